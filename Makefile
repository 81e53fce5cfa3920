# Each target fetches what it needs into the checkout: .venv, .tools and .work.

PYTHON ?= python3
TORCH := 2.13.0

PY := .venv/bin/python
PINS := requirements/image.txt requirements/test.txt
INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
FETCH := $(PY) scripts/fetch_tools.py

export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)
export CLUSTER

.PHONY: help demo cluster-demo test lint test-local test-cluster test-frameworks bench \
	manifests dist cluster-up cluster-down setup clean

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "%-16s %s\n", $$1, $$2}'

demo: .venv/.base ## Kill a trainer in the middle of a save and resume it, with no cluster
	@$(FETCH) demo
	@$(PY) examples/demo/demo.py

cluster-demo: setup ## The same story on Kubernetes, through Helm and kubectl
	@$(PY) -m tests.cluster run bash examples/cluster-demo.sh

test: setup ## Lint, check types and run the tests; CLUSTER=bare where no Docker engine runs
	@bash scripts/test.sh

lint: setup ## ruff, mypy, import-linter, shellcheck and actionlint
	ruff check
	ruff format --check
	mypy
	lint-imports

test-local: setup ## The tests that need no pods
	pytest -m "not cluster and not frameworks" -n 3 --dist loadfile

setup: .venv/.test
	@$(FETCH) stores clients api-server lint

clean: ## Remove all that the targets fetched and built
	rm -rf .venv .tools .work build dist

$(PY):
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Piton needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml $(PINS) | $(PY)
	@echo "Installing Piton into .venv"
	@$(PY) $(INSTALL) $(PINS:%=-c %) -e . numpy py-rattler
	@touch $@

.venv/.test: .venv/.base
	@echo "Installing the test dependencies into .venv"
	@$(PY) $(INSTALL) --no-deps $(PINS:%=-r %)
	@$(call install-torch,$(PY))
	@touch $@

# The default build for Linux brings gigabytes of CUDA. Take the CPU build: from pip's own
# sources if they have it, or else from PyTorch's index, which uv knows.
install-torch = $(1) $(INSTALL) torch==$(TORCH)+cpu 2>/dev/null || { \
	$(1) $(INSTALL) uv && $(1) -m uv pip install --torch-backend cpu torch==$(TORCH); }
