import io
import json
import subprocess
import sys
from itertools import islice

import pytest
import torch

from piton.data import Dataset
from piton.errors import ConfigError, NewerFormatError
from tests.datasets.builders import number, put, reads, shards, write

COUNTS = [4, 0, 7, 1, 5, 6]
KINDS = ["tar", "tgz", "zip"]


def states_and_items(dataset):
    """The state before each item, and after the last."""
    states, items = [dataset.state_dict()], []
    for item in dataset:
        items.append(item)
        states.append(dataset.state_dict())
    return json.loads(json.dumps(states)), items


def resumed(dataset, state):
    dataset.load_state_dict(state)
    assert json.loads(json.dumps(dataset.state_dict())) == json.loads(json.dumps(state))
    return dataset


def not_fifths(sample):
    return None if number(sample) % 5 == 0 else number(sample)


@pytest.mark.parametrize("buffer", [0, 1, 5, 100])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rank": 1, "world_size": 2},
        {"rank": 0, "world_size": 2, "transform": not_fifths},
        {"unit": "member", "transform": lambda sample: sample["__key__"], "seed": 3},
    ],
    ids=["alone", "second-rank", "making-up", "members"],
)
def test_every_state_gives_the_same_remainder_and_the_same_states(tmp_path, buffer, options):
    write(tmp_path, shards(COUNTS, KINDS))
    options = {"transform": number, "shuffle": True, "shuffle_buffer": buffer} | options
    first, second = Dataset(tmp_path, **options), Dataset(tmp_path, **options)
    first.set_epoch(2)
    states, items = states_and_items(first)
    assert len(items) >= 11
    for taken, state in enumerate(states):
        assert states_and_items(resumed(second, state)) == (states[taken:], items[taken:])


@pytest.mark.parametrize("buffer", [0, 4, 11, 100])
def test_one_ranks_state_resumes_the_others(tmp_path, buffer, as_worker):
    write(tmp_path, shards([9, 3, 0, 20, 13], KINDS))
    as_worker(1, 2)
    options = {"transform": number, "shuffle": True, "shuffle_buffer": buffer, "world_size": 2}
    states, _ = states_and_items(Dataset(tmp_path, rank=0, **options))
    items = list(other := Dataset(tmp_path, rank=1, **options))
    assert len(items) == 11
    for taken, state in enumerate(states):
        assert list(resumed(other, state)) == items[taken:]


@pytest.mark.parametrize("buffer", [0, 40])
def test_a_new_process_resumes_without_reading_finished_shards(s3_url, proxy, buffer):
    put(s3_url, shards([2] * 10 + [10] * 8))
    dataset = Dataset(s3_url, shuffle=True, shuffle_buffer=buffer)
    samples = iter(dataset)
    assert len(list(islice(samples, 37))) == 37
    state, rest = dataset.state_dict(), list(samples)
    proxy.requests.clear()
    script = """
import json, sys
sys.modules["torch"] = None
from piton.data import Dataset
dataset = Dataset(sys.argv[1] + "/", shuffle=True, shuffle_buffer=int(sys.argv[2]))
dataset.load_state_dict(json.load(sys.stdin))
print(*(sample["__key__"] for sample in dataset))
"""
    command = [sys.executable, "-c", script, s3_url, str(buffer)]
    keys = subprocess.check_output(command, input=json.dumps(state), text=True).split()
    assert len(keys) == 63
    assert keys == [sample["__key__"] for sample in rest]
    unfinished = {sample["__url__"].split("/", 3)[3] for sample in rest}
    assert {request.key for request in reads(proxy)} == unfinished
    assert len(unfinished) < 18


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_large_archive_resumes_in_its_middle(s3_url, proxy, kind):
    put(s3_url, shards([12], [kind], size=1 << 20))
    dataset = Dataset(s3_url, transform=number)
    states, _ = states_and_items(dataset)
    proxy.requests.clear()
    assert list(resumed(dataset, states[9])) == [9, 10, 11]
    assert sum(request.reply_size for request in reads(proxy)) < 5 << 20


def test_the_state_holds_no_samples_and_loads_as_weights_only(tmp_path):
    dataset = Dataset(write(tmp_path, shards([50] * 4, size=1000)), shuffle=True)
    next(iter(dataset))
    torch.save(dataset.state_dict(), saved := io.BytesIO())
    assert saved.tell() < 3000
    saved.seek(0)
    dataset.load_state_dict(torch.load(saved, weights_only=True))
    assert len(list(dataset)) == 199


def test_a_state_serves_one_pass_and_yields_to_a_later_epoch(tmp_path):
    dataset = Dataset(write(tmp_path, shards([6])), transform=number, shuffle=True)
    dataset.set_epoch(3)
    states, items = states_and_items(dataset)
    resumed(dataset, states[4]).set_epoch(3)
    assert (list(dataset), list(dataset)) == (items[4:], items)
    resumed(dataset, states[6]).set_epoch(4)
    assert len(list(dataset)) == 6
    dataset.set_epoch(5)
    assert (dataset.state_dict()["epoch"], dataset.state_dict()["yielded"]) == (5, 0)


def test_a_copy_of_the_data_resumes(tmp_path, s3_url):
    states, items = states_and_items(Dataset(write(tmp_path, shards([3, 3])), transform=number))
    copy = Dataset(put(s3_url, shards([3, 3])), transform=number)
    assert list(resumed(copy, states[4])) == items[4:]


def test_a_state_that_does_not_fit_is_refused(tmp_path):
    write(tmp_path, shards([3, 3]))
    state = Dataset(tmp_path).state_dict()
    for other in (Dataset(tmp_path, shuffle=True), Dataset(tmp_path / "shard-00.tar")):
        with pytest.raises(ConfigError, match="saved with other objects"):
            other.load_state_dict(state)
    with pytest.raises(ConfigError, match="as many ranks and workers"):
        iter(resumed(Dataset(tmp_path, rank=0, world_size=2), state))
    for junk in (None, {}, state | {"next": [0, -1, 0]}):
        with pytest.raises(ConfigError, match="not a dataset's state"):
            Dataset(tmp_path).load_state_dict(junk)
    with pytest.raises(NewerFormatError):
        Dataset(tmp_path).load_state_dict(state | {"format": 2})
