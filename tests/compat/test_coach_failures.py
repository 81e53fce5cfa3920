"""Kills, rivals, races and faults around the lock."""

import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from piton.compat.coach import SecondWriterError, WaitTimeoutError, waiting
from piton.errors import DamagedError, ForbiddenError, NoSuchBucketError, UnavailableError
from tests.compat.helpers import checkpoint, data_store, keys, start, tree, write
from tests.support.wait import until


def in_place(version):
    return {"m.a": version, "m.b": version, "checkpoint": b'model_checkpoint_path: "m"\n'}


def save(coach, directory, files, **options):
    write(directory, files)
    store = coach(directory.name, **options)
    store.save_to_store()
    return store


TRAINER = """
import pathlib, sys, time
from tests.compat.helpers import checkpoint, data_store, write
endpoint, bucket, directory, *numbers = sys.argv[1:]
store = data_store(endpoint, bucket, directory, lease=0.5)
for number in numbers:
    write(pathlib.Path(directory), checkpoint(int(number)))
    store.signal_ready()
time.sleep(600)
"""


def test_a_writer_killed_in_a_save_blocks_neither_readers_nor_its_successor(
    coach, proxy, bucket, bucket_name, tmp_path
):
    stuck = proxy.hang(method="PUT", key="^2_.*meta")
    with start(TRAINER, proxy.endpoint, bucket_name, tmp_path / "killed", 1, 2) as process:
        until(lambda: stuck.hits and "2_Step-200.ckpt.index" in keys(bucket))
        process.kill()
    proxy.clear()
    assert ".lock" in keys(bucket)
    coach("worker").load_from_store()
    assert tree(tmp_path / "worker") == checkpoint(1) | {".ready": b""}
    save(coach, tmp_path / "successor", checkpoint(2))
    assert ".lock" not in keys(bucket)
    coach("worker").load_from_store(2)


def test_a_wait_for_a_dead_trainer_says_where_what_and_why(
    coach, proxy, bucket, bucket_name, tmp_path
):
    worker = coach("worker")
    with start(TRAINER, proxy.endpoint, bucket_name, tmp_path / "killed", 0) as process:
        until(lambda: ".ready" in keys(bucket) and ".lock" not in keys(bucket))
        until(lambda: worker.writer_state() == "alive")
        process.kill()
    until(lambda: worker.writer_state() == "silent", interval=0.1)
    message = rf"checkpoint 1 at s3://{bucket_name}/: the last checkpoint seen is 0; .*silent"
    with pytest.raises(WaitTimeoutError, match=message):
        worker.load_from_store(1, timeout=0.1)


def test_a_lock_that_coach_left_holds_for_one_lease(coach, bucket, tmp_path):
    save(coach, tmp_path / "a", checkpoint(1))
    bucket.put(".lock", b"")
    with pytest.raises(TimeoutError, match="a save is in progress"):
        coach("worker", lease=3600).load_from_store(timeout=0.1)
    assert tree(tmp_path / "worker") == {}
    coach("worker", lease=0.1).load_from_store()
    save(coach, tmp_path / "b", checkpoint(2), lease=0.1)
    assert ".lock" not in keys(bucket)


def test_an_empty_prefix_is_polled_at_a_pace_with_one_message(coach, caplog, monkeypatch):
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    monkeypatch.setattr(waiting, "time", clock)
    caplog.set_level(logging.INFO, "piton")
    with pytest.raises(WaitTimeoutError, match=r"waited 0 s .* no pointer"):
        coach("restore").load_from_store(timeout=0)
    assert pauses == []
    with pytest.raises(WaitTimeoutError, match=r"waited 40 s .* no pointer"):
        coach("worker", timeout=40).load_from_store()
    assert pauses == [0.25, 0.5, 1, 2, 4, 8, 10, 10, 4.25]
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("first", "second", "fails"),
    [(checkpoint(1), checkpoint(2), "meta"), (in_place(b"1"), in_place(b"2"), r"m\.b")],
)
def test_a_failed_save_frees_the_lock_and_leaves_the_previous(
    coach, proxy, bucket, tmp_path, first, second, fails
):
    save(coach, tmp_path / "a", first)
    proxy.answer(403, method="PUT", key=fails)
    with pytest.raises(ForbiddenError, match=fails):
        save(coach, tmp_path / "a", second)
    assert ".lock" not in keys(bucket)
    coach("worker").load_from_store(timeout=0)
    assert tree(tmp_path / "worker") == first


def test_files_of_two_saves_are_never_loaded(coach, proxy, bucket, tmp_path):
    save(coach, tmp_path / "a", in_place(b"1"))
    proxy.answer(403, method="PUT", key=r"^m\.b", times=1)
    with pytest.raises(ForbiddenError):
        save(coach, tmp_path / "a", in_place(b"2"), lease=0.1)
    assert ".lock" in keys(bucket)
    worker = coach("worker", lease=0.1)

    def refused():
        with pytest.raises(WaitTimeoutError) as caught:
            worker.load_from_store(timeout=0)
        return "must be saved again" in str(caught.value)

    until(refused, interval=0.1)
    save(coach, tmp_path / "a", in_place(b"3"), lease=0.1)
    worker.load_from_store()
    assert tree(tmp_path / "worker") == in_place(b"3")
    assert keys(bucket) == ["checkpoint", "m.a", "m.b"]


@pytest.mark.parametrize("moment", ["^checkpoint$", r"^m\.a", r"^m\.b"])
def test_a_save_that_starts_after_the_readers_check_gives_no_mixture(
    coach, proxy, minio, bucket_name, tmp_path, moment
):
    trainer = data_store(minio.endpoint, bucket_name, write(tmp_path / "a", in_place(b"1")))
    trainer.save_to_store()
    write(tmp_path / "a", in_place(b"2"))
    overtaken = proxy.call(lambda _: trainer.save_to_store(), method="GET", key=moment, times=1)
    coach("worker").load_from_store()
    assert overtaken.hits == 1
    assert tree(tmp_path / "worker") == in_place(b"2")


def test_a_second_writer_leaves_a_live_lock_alone(coach, proxy, bucket, tmp_path):
    slow = proxy.hold(method="PUT", key="^1_.*meta")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(save, coach, tmp_path / "a", checkpoint(1), lease=3600)
        until(lambda: slow.hits)
        second = pool.submit(save, coach, tmp_path / "b", checkpoint(2), lease=0.5)
        # The first writer's heartbeats, sooner than its long lease would send them.
        beats = iter(range(10**6))
        until(lambda: bucket.put(".piton-heartbeat", b"%d" % next(beats)) or second.done())
        slow.remove()
        with pytest.raises(SecondWriterError, match="another writer is saving"):
            second.result()
        first.result()
    assert set(keys(bucket)) == set(checkpoint(1))


def test_a_slow_save_keeps_beating(coach, proxy, bucket, tmp_path):
    slow = proxy.hold(method="PUT", key="meta")
    with ThreadPoolExecutor() as pool:
        saving = pool.submit(save, coach, tmp_path / "a", checkpoint(1), lease=0.15)
        until(lambda: slow.hits)
        beat = bucket.get(".piton-heartbeat")
        until(lambda: bucket.get(".piton-heartbeat") != beat)
        slow.remove()
        saving.result().close()


def test_a_block_that_fails_to_finish_stops_beating(coach, proxy):
    trainer = coach("a")
    trainer.signal_ready()
    proxy.answer(403, method="PUT", key=r"^\.finished")
    with pytest.raises(ForbiddenError), trainer:
        pass
    assert coach("worker").writer_state() == "closed"


def test_a_failed_setup_stops_beating(coach, proxy, heartbeats, tmp_path):
    proxy.answer(403, method="PUT", key="meta")
    with pytest.raises(ForbiddenError):
        coach("a").setup_checkpoint_dir(str(write(tmp_path / "earlier", checkpoint(1))))
    assert [quiet.is_set() for quiet in heartbeats.values()] == [True]


def test_a_writer_that_was_replaced_is_refused(coach, bucket, tmp_path):
    first = save(coach, tmp_path / "a", checkpoint(1))
    save(coach, tmp_path / "b", checkpoint(5))
    write(tmp_path / "a", checkpoint(2))
    with pytest.raises(SecondWriterError, match="taken over"):
        first.save_to_store()
    assert bucket.get(".coach_checkpoint") == b"5_Step-500.ckpt"


def test_a_failed_load_changes_nothing_local(coach, proxy, tmp_path):
    save(coach, tmp_path / "a", checkpoint(2))
    write(tmp_path / "worker", checkpoint(1))
    proxy.answer(403, key="meta")
    with pytest.raises(ForbiddenError, match="meta"):
        coach("worker").load_from_store()
    assert tree(tmp_path / "worker") == checkpoint(1)


def test_bytes_that_differ_from_what_was_saved_are_refused(coach, proxy, bucket, tmp_path):
    save(coach, tmp_path / "a", checkpoint(1))
    etag = bucket.stat("1_Step-100.ckpt.meta").etag
    headers = {"ETag": f'"{etag}"', "Content-Range": "bytes 0-8/9"}
    proxy.answer(206, body=b"meta of X", headers=headers, method="GET", key="meta")
    with pytest.raises(DamagedError, match="meta"):
        coach("worker").load_from_store()


def test_a_missing_bucket_and_an_outage_raise_as_themselves(coach, proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    for call in ("save_to_store", "load_from_store"):
        with pytest.raises(NoSuchBucketError):
            getattr(data_store(proxy.endpoint, "no-such-bucket", tmp_path), call)()
        outage = proxy.reset()
        with pytest.raises(UnavailableError):
            getattr(coach("a"), call)()
        outage.remove()


def test_a_lock_that_could_not_be_freed_does_not_delay_its_own_writer(
    coach, proxy, bucket, tmp_path
):
    trainer = save(coach, tmp_path / "a", checkpoint(1), lease=3600)
    proxy.answer(403, method="DELETE", key=r"^\.lock", times=1)
    with pytest.raises(ForbiddenError):
        trainer.save_to_store()
    trainer.save_to_store()
    assert ".lock" not in keys(bucket)
