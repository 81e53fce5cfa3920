"""Many requests in few threads, and a process that is short of resources or forks."""

import os
import resource
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from piton.transfer import Download, Stored, Transfer, Upload
from piton.transfer.limits import is_on_local_disk
from tests.store.files import PART, transfer, write
from tests.support.wait import until


def python(script, **options):
    return subprocess.Popen([sys.executable, "-c", script], text=True, **options)


def test_many_requests_share_few_threads(faulty, proxy, tmp_path):
    uploads = [Upload(str(n), write(tmp_path / str(n), 9, n)) for n in range(40)]
    held = proxy.hold()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(transfer(faulty, workers=40).upload, uploads)
        until(lambda: held.hits == 40)
        assert sum(thread.name == "piton-transfer" for thread in threading.enumerate()) <= 8
        held.remove()
    assert len(call.result()) == len(list(faulty.list())) == 40


@pytest.mark.parametrize(("kind", "local"), [("ext4", True), ("nfs4", False), ("fuse.a b", False)])
def test_a_network_file_system_is_told_from_a_local_disk(tmp_path, kind, local):
    device, mounts = tmp_path.stat().st_dev, tmp_path / "mountinfo"
    ours = f"2 1 {os.major(device)}:{os.minor(device)} / /mnt rw shared:1 - {kind} source rw"
    mounts.write_text(f"1 0 999:1 / / rw - lustre source rw\n{ours}\n")
    assert is_on_local_disk(tmp_path / "not/made/yet", mounts) == local


def test_files_on_a_network_file_system_are_read_side_by_side(faulty, tmp_path, monkeypatch):
    monkeypatch.setattr("piton.transfer.transfer.is_on_local_disk", lambda _: False)
    barrier = threading.Barrier(16, timeout=60)
    path = write(tmp_path / "f", 9)
    uploads = [Upload(str(n), path, inspect=lambda *_: barrier.wait()) for n in range(16)]
    assert len(transfer(faulty, workers=16).upload(uploads)) == 16


def test_a_request_that_waits_to_be_retried_holds_up_no_other(faulty, proxy, tmp_path):
    uploads = [Upload(f"{n:02}", write(tmp_path / str(n), 9, n)) for n in range(40)]
    proxy.answer(503, key="/0[0-7]", headers={"Retry-After": "10"})
    mover = transfer(faulty, workers=16)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(mover.upload, uploads)
        until(lambda: len(list(faulty.list())) == 32)
        mover.cancel()
    assert proxy.count(key="/0[0-7]") <= 16


def test_downloads_that_are_cut_side_by_side_are_each_resumed(faulty, proxy, tmp_path):
    uploads = [Upload(str(n), write(tmp_path / str(n), 700_000, n)) for n in range(6)]
    contents = transfer(faulty).upload(uploads)
    proxy.cut(200_000)
    out = tmp_path / "out"
    transfer(faulty).download(Download(str(n), out / str(n), contents[n]) for n in range(6))
    assert all((out / each.key).read_bytes() == each.path.read_bytes() for each in uploads)


def test_a_copy_to_a_slow_server_does_not_pile_up_its_source(minio, s3_url, secure_minio, tmp_path):
    source, path = minio.store(s3_url), write(tmp_path / "f", 4 * PART)
    target = secure_minio.store(f"s3://{secure_minio.make_bucket()}", max_bytes_per_second=4 * PART)
    stored = Stored("a", Transfer(source, part_size=2 * PART).upload([Upload("a", path)])[0])
    tracemalloc.start()
    try:
        transfer(target).copy(source, [(stored, "b"), (stored, "c")])
        assert tracemalloc.get_traced_memory()[1] < 3 * PART
    finally:
        tracemalloc.stop()
    assert target.get("b") == target.get("c") == path.read_bytes()


def test_a_stream_that_is_left_half_read_spoils_no_later_request(minio, s3_url, tmp_path):
    store, data = minio.store(s3_url), write(tmp_path / "f", PART).read_bytes()
    store.put("k", data)
    with store.open("k") as first, store.open("k", start=9) as second:
        assert (first.read(5), second.read(5), first.read(4)) == (data[:5], data[9:14], data[5:9])
    assert (store.get("k"), store.counters.retries) == (data, 0)


def test_a_forked_child_that_exits_leaves_the_parents_connections_alone(secure_minio):
    script = f"""
import os, sys
from piton.store import open_store
store = open_store("s3://{secure_minio.make_bucket()}")
store.put("k", bytes(20_000_000))
stream = store.open("k")
store.put("small", b"x")
if not os.fork():
    sys.exit(store.get("small") != b"x")
print(os.wait()[1], len(stream.read()), store.get("small"), store.counters.retries)
"""
    child = python(script, env=os.environ | secure_minio.env, stdout=subprocess.PIPE)
    assert child.communicate()[0] == "0 20000000 b'x' 0\n"


def test_a_process_with_thousands_of_open_files_works(s3_url):
    script = f"""
import os, resource
from piton.store import open_store
resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 2000))
[os.dup(2) for _ in range(1100)]
open_store({s3_url!r}).put("k", b"x")
"""
    assert python(script).wait() == 0


def test_ctrl_c_ends_a_request_and_the_store_still_works(proxy, s3_url):
    hung = proxy.hang(key="slow")
    script = f"""
from piton.store import open_store
store = open_store({s3_url!r})
try:
    store.get("slow")
except KeyboardInterrupt:
    store.put("k", b"x")
"""
    child = python(script, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    until(lambda: hung.hits)
    child.send_signal(signal.SIGINT)
    assert (child.wait(), proxy.count(method="PUT")) == (0, 1)


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_transfer_makes_do_with_the_threads_that_start(store, tmp_path, monkeypatch, allowed):
    sizes, start, left = [1, 2, 3, PART + 1], threading.Thread.start, iter(range(allowed))
    uploads = [Upload(str(size), write(tmp_path / str(size), size)) for size in sizes]

    def start_or_fail(thread):
        if next(left, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_or_fail)
        transfer(store).upload(uploads)
    assert [info.size for info in store.list()] == sizes


def test_a_push_works_in_little_address_space(store, tmp_path):
    for number in range(100):
        write(tmp_path / f"step-1/{number}", 4 * PART if number < 2 else 9)
    write(tmp_path / "step-1/DONE", 1)
    push = subprocess.run(
        [sys.executable, "-m", "piton_sidecar", "push", tmp_path, store.url, "--marker", "DONE"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (300_000 * 1024,) * 2),
        capture_output=True,
        text=True,
    )
    assert push.returncode == 0, push.stderr
    assert len(list(store.list("checkpoints/"))) == 101
