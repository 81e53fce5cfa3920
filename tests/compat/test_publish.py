import pytest

from piton.coach_protocol.publisher import Publisher
from piton.errors import ConfigError, DamagedError, ForbiddenError, SecondWriterError
from piton.run import FileRecord
from piton.store import DirectoryStore
from tests.compat.helpers import checkpoint, commit, keys, start, tree, write
from tests.support.wait import until


@pytest.fixture
def run(proxy, s3_url):
    return proxy.store(s3_url)


@pytest.fixture
def target(proxy, bucket_name):
    return proxy.store(f"s3://{bucket_name}/models")


def contents(store):
    return {key: store.get(key) for key in keys(store)}


def test_the_target_holds_the_newest_files_only(store, tmp_path):
    run = DirectoryStore(tmp_path / "run")
    publisher = Publisher(run, store)
    publisher.publish(commit(run, tmp_path, "a", checkpoint(1) | {"empty": b""}))
    publisher.publish(commit(run, tmp_path, "b", checkpoint(2)))
    assert contents(store) == checkpoint(2) | {".ready": b""}
    publisher.finish()
    assert contents(store) == checkpoint(2) | {".ready": b"", ".finished": b""}


def test_copies_stay_in_the_store_under_the_lock_with_the_pointer_last(
    run, target, proxy, tmp_path
):
    files = {"latest": b"step_1", "step_1/a": b"a" * 2_000_000, "step_1/b": b"b"}
    records = commit(run, tmp_path, "a", files, pointers=["latest"])
    proxy.requests.clear()
    Publisher(run, target).publish(records)
    changes = [r for r in proxy.seen(method=("PUT", "DELETE")) if ".piton-" not in r.key]
    order = [(r.method, r.key.removeprefix("models/")) for r in changes]
    assert order[0] == ("PUT", ".lock")
    assert order[3:] == [("PUT", "latest"), ("PUT", ".ready"), ("DELETE", ".lock")]
    assert sum(request.size for request in changes) < 100
    assert not proxy.seen(method="GET", key="step_1/a", when=lambda r: r.reply_size > 1000)


def test_unchanged_files_are_not_copied_again_unless_they_were_replaced(
    run, target, proxy, tmp_path
):
    loose = {"config": b"same", "vocab": b"same too"}
    Publisher(run, target).publish(commit(run, tmp_path, "a", checkpoint(1) | loose))
    target.put("vocab", b"vandalised")
    proxy.requests.clear()
    Publisher(run, target).publish(commit(run, tmp_path, "b", checkpoint(2) | loose))
    assert not proxy.seen(method="PUT", key="models/config")
    assert target.get("vocab") == b"same too"


def test_a_bucket_root_keeps_the_run_and_other_data(run, bucket, tmp_path):
    bucket.put("notes.txt", b"mine")
    bucket.put("0_Step-0.ckpt.index", b"mine")
    publisher = Publisher(run, bucket)
    publisher.publish(commit(run, tmp_path, "a", checkpoint(1) | {"card": b"published"}))
    bucket.put("card", b"now mine")
    publisher.publish(commit(run, tmp_path, "b", checkpoint(2)))
    top = {key for key in keys(bucket) if not key.startswith("run/")}
    assert top == {"notes.txt", "0_Step-0.ckpt.index", "card", ".ready", *checkpoint(2)}
    assert len(keys(run)) == 9


def test_what_a_coach_trainer_saved_is_not_pruned(coach, run, bucket, tmp_path):
    write(tmp_path / "trainer", checkpoint(1))
    coach("trainer").save_to_store()
    Publisher(run, bucket).publish(commit(run, tmp_path, "a", checkpoint(2)))
    assert {*checkpoint(1), *checkpoint(2)} <= set(keys(bucket))


def test_it_never_writes_into_a_run(run, bucket, target, tmp_path):
    records = commit(run, tmp_path, "a", {"run/journal/1.json": b"x"})
    with pytest.raises(ConfigError, match="would write into the run"):
        Publisher(run, bucket).publish(records)
    target.put(".lock", b'{"beat": 1}')
    target.put("journal/1.json", b"{}")
    with pytest.raises(ConfigError, match="holds a Piton run"):
        Publisher(run, target).publish(records)
    assert keys(target) == [".lock", "journal/1.json"]


def test_links_become_copies_and_markers_are_left_out(run, target, tmp_path):
    files = {"e1/model": b"weights", ".lockfile": b"", ".finished": b""}
    records = [
        *commit(run, tmp_path, "a", files),
        FileRecord("e1", "dir", 0o755, 0),
        FileRecord("last.ckpt", "link", 0o777, 0, target="e1/model", pointer=True),
        FileRecord("latest", "link", 0o777, 0, target="e1", pointer=True),
    ]
    Publisher(run, target).publish(records)
    copies = dict.fromkeys(["e1/model", "last.ckpt", "latest/model"], b"weights")
    assert contents(target) == copies | {".ready": b""}


def test_a_tensorflow_checkpoint_gains_the_pointer_that_coach_reads(run, target, tmp_path):
    files = {"model.ckpt-7.index": b"i", "checkpoint": b'model_checkpoint_path: "/c/model.ckpt-7"'}
    publisher = Publisher(run, target)
    publisher.publish(commit(run, tmp_path, "a", files))
    assert target.get(".coach_checkpoint") == b"model.ckpt-7"
    publisher.publish(commit(run, tmp_path, "b", {"checkpoint": b"\x80 not a pointer"}))
    assert keys(target) == [".ready", "checkpoint"]


def test_a_run_that_goes_on_withdraws_finished(run, target, tmp_path):
    first = Publisher(run, target)
    first.publish(commit(run, tmp_path, "a", checkpoint(1)))
    first.finish()
    Publisher(run, target).publish(commit(run, tmp_path, "b", checkpoint(2)))
    assert ".finished" not in keys(target)


def test_a_failed_copy_frees_the_lock_and_keeps_the_previous(run, target, proxy, tmp_path):
    publisher = Publisher(run, target)
    publisher.publish(commit(run, tmp_path, "a", checkpoint(1)))
    proxy.answer(403, method="PUT", key="models/2_.*meta")
    with pytest.raises(ForbiddenError):
        publisher.publish(commit(run, tmp_path, "b", checkpoint(2)))
    assert checkpoint(1).items() <= contents(target).items()
    assert ".lock" not in keys(target)


def test_files_of_two_saves_stay_locked_until_repaired(run, target, proxy, tmp_path):
    publisher = Publisher(run, target)
    publisher.publish(commit(run, tmp_path, "a", {"model": b"1", "optimizer": b"1"}))
    second = commit(run, tmp_path, "b", {"model": b"2", "optimizer": b"2"})
    proxy.answer(403, method="PUT", key="models/optimizer", times=1)
    with pytest.raises(ForbiddenError):
        publisher.publish(second)
    with pytest.raises(DamagedError, match="half written"):
        publisher.finish()
    assert ".lock" in keys(target)
    publisher.publish(second)
    assert contents(target) == {"model": b"2", "optimizer": b"2", ".ready": b""}


def test_another_run_takes_over_and_the_first_is_told(run, target, tmp_path):
    other = DirectoryStore(tmp_path / "other")
    first = Publisher(run, target)
    first.publish(commit(run, tmp_path, "a", checkpoint(1)))
    Publisher(other, target).publish(commit(other, tmp_path, "b", checkpoint(2)))
    with pytest.raises(SecondWriterError, match="other"):
        first.publish(commit(run, tmp_path, "c", checkpoint(3)))
    assert contents(target) == checkpoint(2) | {".ready": b""}


KILLED = """
import pathlib, sys
from piton.coach_protocol.publisher import Publisher
from piton.store import open_store
from tests.compat.helpers import checkpoint, commit
run, target = map(open_store, sys.argv[1:3])
publisher = Publisher(run, target, lease=3600)
for n in (1, 2):
    publisher.publish(commit(run, pathlib.Path(sys.argv[3]), str(n), checkpoint(n)))
"""


def test_after_a_kill_the_next_publisher_cleans_up_without_waiting(run, target, proxy, tmp_path):
    stuck = proxy.hang(method="PUT", key="models/2_.*meta")
    with start(KILLED, run.url, target.url, tmp_path) as process:
        until(lambda: stuck.hits and "2_Step-200.ckpt.index" in keys(target))
        process.kill()
    proxy.clear()
    assert ".lock" in keys(target)
    Publisher(run, target).publish(commit(run, tmp_path, "c", checkpoint(3)))
    assert contents(target) == checkpoint(3) | {".ready": b""}


def test_our_coach_store_loads_it(coach, run, target, tmp_path):
    Publisher(run, target).publish(commit(run, tmp_path, "a", checkpoint(4)))
    coach("worker", prefix="models").load_from_store()
    assert tree(tmp_path / "worker") == checkpoint(4) | {".ready": b""}
