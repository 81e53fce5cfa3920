"""Ray 2.61's own JsonWriter and JsonReader against ours."""

import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from piton.compat.rllib import JsonReader, JsonWriter, MultiAgentBatch
from tests.compat.helpers import oracle, tree
from tests.support import ROOT, public_data

RECORDINGS = ["rllib/cartpole-small.json", "rllib/moab-first-line.json"]


def columns(steps):
    random = np.random.default_rng(steps)
    return {
        "obs": random.integers(0, 255, (steps, 100, 100, 3), np.uint8),
        "new_obs": {"speed": random.random((steps, 2), np.float32)},
        "actions": random.integers(0, 4, steps),
        "rewards": np.array([np.nan, -np.inf, 1e-7, 0.1, 1e16][:steps], np.float32),
        "terminateds": np.arange(steps) == steps - 1,
        "infos": [{"name": "é", "lives": [t, None]} for t in range(steps)],
    }


BATCHES = [columns(5), {"count": 3, "policy_batches": {"a": columns(2), "b": columns(3)}}]


def plain(batch):
    return vars(batch) if isinstance(batch, MultiAgentBatch) else batch


def assert_same(first, second):
    """Also in count, dtype and shape: Ray drops a bad record without raising."""
    assert isinstance(first, type(second)) or isinstance(second, type(first))
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        for name in first:
            assert_same(first[name], second[name])
    elif isinstance(first, list):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(first, second, strict=True)


def as_read(batch):
    """JSON has no float32."""
    if "policy_batches" in batch:
        policies = {name: as_read(each) for name, each in batch["policy_batches"].items()}
        return batch | {"policy_batches": policies}
    return batch | {"rewards": batch["rewards"].astype(float)}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    python, work = oracle("ray"), tmp_path_factory.mktemp("ray")
    (work / "path").write_bytes(pickle.dumps([str(ROOT / "library"), *sys.path]))
    (work / "batches").write_bytes(pickle.dumps(BATCHES))
    with JsonWriter(work / "without-ray") as writer:
        writer.write(BATCHES[0])
        writer.write(MultiAgentBatch(**BATCHES[1]))
        writer.write({"t": [1], "env": "a string column"})
    try:
        recordings = list(map(public_data, RECORDINGS))
    except pytest.skip.Exception:
        recordings = []
    script = Path(__file__).with_name("ray_oracle.py")
    subprocess.run([python, "-P", script, work, *recordings], check=True, timeout=280)
    return SimpleNamespace(work=work, **pickle.loads((work / "results").read_bytes()))


def test_ray_reads_what_we_write_with_and_without_it(ran):
    *batches, with_string = ran.ray[f"{ran.work}/without-ray"]
    assert_same(batches, list(map(as_read, BATCHES)))
    assert_same(ran.ray[f"{ran.work}/piton/packed"], batches)
    assert with_string["env"] == "a string column"


def test_we_read_what_ray_writes_with_and_without_it(ran):
    expected = list(map(as_read, BATCHES))
    assert_same(list(map(plain, JsonReader(ran.work / "ray/packed"))), expected)
    assert_same(ran.piton[f"{ran.work}/ray/packed"], expected)


def test_unpacked_files_are_equal_byte_for_byte(ran):
    (ours,), (theirs,) = (tree(ran.work / name / "plain").values() for name in ("piton", "ray"))
    assert ours == theirs
    assert ours.count(b"\n") == 2


@pytest.mark.parametrize("name", RECORDINGS)
def test_both_read_the_same_from_public_recordings(ran, name):
    path = public_data(name)
    assert ran.ray[str(path)]
    assert_same(ran.piton[str(path)], ran.ray[str(path)])


def test_inside_an_algorithm_records_are_joined_and_actions_normalised(ran):
    assert_same(ran.piton["normalised"], ran.ray["normalised"])
    assert ran.piton["normalised"]["actions"].tolist() == [[1], [1]]
