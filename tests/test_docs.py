"""The README's commands run, and the docs name what the code has."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from piton_operator.spec import read_spec
from piton_sidecar.cli import COMMANDS
from tests.support import ROOT

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
API = re.findall(r"^\| `(piton[.\w]*)` \| (.*?) \|", (ROOT / "docs/python.md").read_text(), re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in README] == []


def test_every_command_is_in_the_reference():
    listed = re.findall(r"^\| `([a-z]+) [-A-Z]", (ROOT / "docs/cli.md").read_text(), re.M)
    assert sorted(listed) == sorted(COMMANDS)


@pytest.mark.parametrize(("name", "listed"), API, ids=[name for name, _ in API])
def test_the_public_names_are_those_that_are_listed(name, listed):
    module = importlib.import_module(name)
    public = getattr(module, "__all__", None) or [n for n in vars(module) if n[0] != "_"]
    assert sorted(public) == re.findall(r"`(\w+)`", listed)
    assert all(hasattr(module, each) for each in public)


def test_every_make_target_in_the_docs_exists():
    targets = re.findall(r"^([a-z-]+):.*## ", (ROOT / "Makefile").read_text(), re.M)
    named = re.findall(r"(?:^|`)make ([a-z-]+)", "\n".join(map(Path.read_text, PAGES)), re.M)
    assert "cluster-demo" in named
    assert set(named) - set(targets) == set()


@pytest.mark.parametrize("name", ["operations.md", "failure-modes.md"])
def test_every_reason_and_alert_is_in_the_code(name):
    patterns = ("library/**/*.py", "sidecar/**/*.py", "operator/**/*.py", "charts/**/alerts.yaml")
    code = "".join(file.read_text() for pattern in patterns for file in ROOT.glob(pattern))
    reasons = re.findall(r"`((?:[A-Z]+[a-z]+)+)`", (ROOT / "docs" / name).read_text())
    assert len(reasons) > 10
    assert [reason for reason in reasons if reason not in code] == []


def test_the_readmes_job_is_valid():
    (text,) = re.findall(r"```yaml\n(.*?)```", README, re.S)
    assert read_spec(yaml.safe_load(text)).checkpoints.keep.last == 3


@pytest.mark.slow
def test_the_demo_ends_with_identical_weights():
    output = subprocess.check_output([sys.executable, ROOT / "examples/demo/demo.py"], text=True)
    assert "resumed at step" in output
    assert output.endswith("They are identical.\n")


def test_the_readmes_commands_train_list_and_restore(tmp_path):
    (script,) = re.findall(r"```sh\n(piton .*?)```", README, re.S)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    output = subprocess.check_output(
        ["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, text=True
    )
    assert re.findall(r"^(step-\d+) ", output, re.M) == ["step-02400", "step-02700", "step-03000"]
    assert (tmp_path / "copy/final.npz").read_bytes() == (tmp_path / "out/final.npz").read_bytes()
