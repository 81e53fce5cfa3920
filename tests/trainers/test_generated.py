"""A slice of the generated trainers. `python -m tests.trainers COUNT` runs more of them."""

import pytest

from piton.errors import NotFoundError
from piton.run import Catalog
from piton_sidecar.layouts.judge import Judge
from piton_sidecar.layouts.snapshots import SnapshotBuilder
from tests.trainers.trial import trial

SLICE = 50


@pytest.mark.parametrize("first", range(0, 3 * SLICE, SLICE))
def test_a_kill_after_any_file_operation_restores_what_stood_after_a_save(first):
    kills = sum(trial(seed) for seed in range(first, first + SLICE))
    assert kills > 20 * SLICE


@pytest.mark.parametrize(
    ("owner", "safeguard", "replacement"),
    [
        (Judge, "_lacking", lambda *_: {}),
        (Catalog, "unreferenced", lambda _, entry, keys: set(keys)),
        (SnapshotBuilder, "_hold", lambda *_: None),
    ],
)
def test_the_oracle_notices_a_missing_safeguard(monkeypatch, owner, safeguard, replacement):
    monkeypatch.setattr(owner, safeguard, replacement)
    with pytest.raises((AssertionError, NotFoundError)):
        list(map(trial, range(10 * SLICE)))
