"""Read-ahead, the cache, and what happens when reading fails."""

import threading
import tracemalloc

import pytest

from piton.data import Dataset
from piton.data.dataset.readahead import ReadAhead, ReadAheadLimits
from piton.data.dataset.sources import ObjectVersion
from piton.errors import (
    ChangedError,
    DamagedError,
    DiskError,
    ForbiddenError,
    NotFoundError,
    UnavailableError,
)
from piton.store import open_store
from tests.datasets.builders import number, put, reads, shards, write
from tests.support.wait import until

MIB = 1 << 20


def test_small_objects_cost_one_request_each_and_overlap(s3_url, proxy):
    put(s3_url, {f"{n:03}": b"%d" % n for n in range(96)})
    dataset = Dataset(s3_url)
    proxy.requests.clear()
    held = proxy.hold(key="/000$")
    samples = []
    reader = threading.Thread(target=lambda: samples.extend(dataset))
    reader.start()
    until(lambda: len(proxy.requests) >= 16)
    held.remove()
    reader.join()
    assert [int(sample["data"]) for sample in samples] == list(range(96))
    assert len(proxy.requests) == 96


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_large_archive_streams_in_bounded_memory(tmp_path, kind):
    write(tmp_path, shards([128], [kind], size=MIB // 2))
    dataset = Dataset(tmp_path, transform=number, read_ahead=4 * MIB)
    tracemalloc.start()
    try:
        assert list(dataset) == list(range(128))
        assert tracemalloc.get_traced_memory()[1] < 24 * MIB
    finally:
        tracemalloc.stop()


def test_read_ahead_runs_on_into_the_next_archive_and_ends_with_the_iterator(s3_url, proxy):
    put(s3_url, shards([2] * 9))
    before = set(threading.enumerate())
    samples = iter(Dataset(s3_url + "/", read_ahead=30_000))
    next(samples)
    until(lambda: len(reads(proxy)) == 3)
    threads = [t for t in set(threading.enumerate()) - before if t.name.startswith("piton-read")]
    del samples
    until(lambda: threads and not any(thread.is_alive() for thread in threads))
    assert len(reads(proxy)) == 3


def test_a_cut_off_body_is_resumed(s3_url, proxy):
    put(s3_url, shards([5, 5]))
    rule = proxy.cut(2048, method="GET", key="shard", times=3)
    assert list(Dataset(s3_url, transform=number)) == list(range(10))
    assert rule.hits == 3


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_body_that_is_always_cut_off_names_its_object(s3_url, proxy, monkeypatch, on_error):
    put(s3_url, shards([5, 5]))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    proxy.cut(2048, key="shard-01", times=1)
    proxy.cut(0, key="shard-01", skip=1)
    seen = []
    with pytest.raises(UnavailableError, match=f"{s3_url}/shard-01.tar"):
        seen.extend(Dataset(s3_url, transform=number, on_error=on_error))
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("error", [ForbiddenError, NotFoundError, ChangedError])
def test_an_unreadable_object_is_named_or_skipped(s3_url, proxy, caplog, error):
    put(s3_url, shards([2, 2, 2]))
    strict = Dataset(s3_url, transform=number)
    lenient = Dataset(s3_url, transform=number, on_error="skip")
    if error is ForbiddenError:
        proxy.answer(403, key="shard-01")
    elif error is NotFoundError:
        open_store(s3_url).delete(["shard-01.tar"])
    else:
        put(s3_url, shards([2, 3]))
    with pytest.raises(error, match=f"{s3_url}/shard-01.tar"):
        list(strict)
    assert list(lenient) == [0, 1, 4, 5]
    assert f"{s3_url}/shard-01.tar" in caplog.text


def test_a_failing_transform_names_its_sample_or_is_skipped(tmp_path, caplog):
    write(tmp_path, shards([3]))

    def invert(sample):
        return 2 // (number(sample) - 1)

    with pytest.raises(ZeroDivisionError, match=r"sample '0001' of .*shard-00\.tar"):
        list(Dataset(tmp_path, transform=invert))
    assert list(Dataset(tmp_path, transform=invert, on_error="skip")) == [-2, 2]
    assert "'0001'" in caplog.text


@pytest.mark.parametrize("cut", [0, 5000])
def test_an_archive_damaged_before_the_count_is_reported_and_ranks_stay_equal(
    tmp_path, caplog, cut
):
    objects = shards([4, 4, 4])
    write(tmp_path, objects | {"shard-01.tar": objects["shard-01.tar"][:cut]})
    with pytest.raises(DamagedError, match=r"shard-01\.tar"):
        Dataset(tmp_path, rank=0, world_size=2)
    options = {"transform": number, "on_error": "skip", "world_size": 2}
    ranks = [list(Dataset(tmp_path, rank=rank, **options)) for rank in range(2)]
    assert ranks == (
        [[0, 1, 2, 3, 4], [5, 8, 9, 10, 11]] if cut else [[0, 1, 2, 3], [8, 9, 10, 11]]
    )
    assert "shard-01.tar" in caplog.text


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_rank_whose_share_is_lost_makes_up_its_count(tmp_path, caplog, shuffle):
    write(tmp_path, shards([4, 4]))
    options = {"transform": number, "on_error": "skip", "world_size": 2, "shuffle": shuffle}
    datasets = [Dataset(tmp_path, rank=rank, **options) for rank in range(2)]
    (tmp_path / "shard-01.tar").unlink()
    assert [sorted(dataset) for dataset in datasets] == [[0, 1, 2, 3]] * 2
    assert "repeating 4 samples" in caplog.text
    (tmp_path / "shard-00.tar").unlink()
    with pytest.raises(DamagedError, match="no sample"):
        list(datasets[0])


def test_a_transform_that_returns_nothing_is_reported(tmp_path, caplog):
    assert list(Dataset(write(tmp_path, shards([2])), transform=lambda sample: None)) == []
    assert "shard-00.tar gave no sample" in caplog.text


def test_a_block_is_not_reused_while_its_request_runs():
    started, late = threading.Event(), threading.Event()
    landed = threading.Event()

    def fetch(blob, start, into):
        if (blob.url, start) == ("a", 1):
            started.set()
            late.wait()
        into[:] = blob.url.encode()
        if late.is_set() and blob.url == "a":
            landed.set()

    spans = [(ObjectVersion("a", 2, ""), 0), (ObjectVersion("b", 2, ""), 0)]
    with ReadAhead(fetch, spans, ReadAheadLimits(memory=2, block=1)) as ahead:
        files = iter(ahead)
        assert next(files).read(1) == b"a"
        started.wait()
        second = next(files)
        until(lambda: all(request.done() for _, request in second.blocks.values()))
        late.set()
        landed.wait()
        assert second.read() == b"bb"


def test_the_cache_serves_the_second_epoch_and_heals(s3_url, proxy, tmp_path):
    put(s3_url, shards([3, 3, 3], ["tar", "tgz", "zip"]))

    def requests_for(expected):
        dataset = Dataset(s3_url, transform=number, cache=tmp_path / "cache", cache_size=MIB)
        proxy.requests.clear()
        assert list(dataset) == list(range(expected))
        return len(proxy.requests)

    assert (requests_for(9), requests_for(9)) == (3, 0)
    block = next(tmp_path.glob("cache/*/*"))
    block.write_bytes(block.read_bytes()[:-1] + b"!")
    assert (requests_for(9), requests_for(9)) == (1, 0)
    put(s3_url, {"shard-02.zip": shards([3, 3, 4], ["zip"])["shard-02.zip"]})
    assert requests_for(10) == 1


def test_a_full_cache_keeps_what_it_has(s3_url, proxy, tmp_path, caplog):
    dataset = Dataset(put(s3_url, shards([1] * 5)), cache=tmp_path, cache_size=30_000)
    assert len(list(dataset)) == 5
    proxy.requests.clear()
    assert len(list(dataset)) == 5
    assert len(proxy.requests) == 3
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 30_000
    assert "it is full" in caplog.text


@pytest.mark.parametrize(("free", "kept"), [(9 * MIB, 0), (11 * MIB, 1)])
def test_without_a_size_the_cache_leaves_a_tenth_of_the_disk(tmp_path, monkeypatch, free, kept):
    usage = type("Usage", (), {"total": 100 * MIB, "free": free})
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    assert len(list(Dataset(write(tmp_path / "data", shards([2])), cache=tmp_path / "cache"))) == 2
    assert len(list(tmp_path.glob("cache/*/*"))) == kept


def test_a_broken_cache_is_refused_at_the_start_and_harmless_later(tmp_path, caplog):
    data, cache = write(tmp_path / "data", shards([2])), tmp_path / "cache"
    dataset = Dataset(data, transform=number, cache=cache)
    cache.rmdir()
    cache.touch()
    assert list(dataset) == [0, 1]
    assert "takes no more" in caplog.text
    with pytest.raises(DiskError, match="cannot make the cache"):
        Dataset(data, cache=cache)
