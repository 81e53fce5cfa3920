#!/usr/bin/env bash
# What `make test` runs, once it has installed everything.
set -euo pipefail

cluster() { python -m tests.cluster "$@"; }
stage() { printf '\n== %s (at %d s)\n' "$1" $SECONDS; }

# Under the second way of installing, the tests that depend most on how Piton was installed.
FROM_MANIFESTS=(tests/cluster/test_{identity,refusals,restricted}.py)
export OMP_NUM_THREADS=1
QUICK=" and not slow"
[[ -z ${SLOW:-} ]] || QUICK=""

if cluster available 2>/dev/null; then
  # The images build while the other tests run. A cluster that was already up stays up.
  [[ -e .work/cluster ]] || trap 'wait; cluster down' EXIT
  mkdir -p .work
  cluster up --install "${INSTALL:-helm}" >.work/cluster-up.log 2>&1 &
  starting=$!
fi

stage "Lint"
MAKEFLAGS="" make --no-print-directory lint

stage "Tests without pods"
pytest -m "not cluster and not frameworks$QUICK" --numprocesses 4 --dist loadfile --durations 5

if [[ ! -v starting ]]; then
  stage "No cluster"
  exec pytest -m cluster
fi
wait "$starting" || { cat .work/cluster-up.log; exit 1; }

# These mostly wait, so many run at once.
stage "Tests on the cluster"
pytest tests/cluster -m "not alone$QUICK" --numprocesses 8 --maxschedchunk 1 --durations 5

stage "Tests that disturb the whole cluster"
pytest tests/cluster -m "alone$QUICK" --durations 5

if [[ ! -v INSTALL ]]; then
  stage "Tests on the cluster, installed from manifests/"
  cluster up --install manifests
  pytest "${FROM_MANIFESTS[@]}" --numprocesses 4
fi
stage "Passed"
