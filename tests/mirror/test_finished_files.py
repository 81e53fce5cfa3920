import os
import re
import shutil
import tracemalloc
from contextlib import suppress

import pytest

from piton.errors import DiskError, UnavailableError, UnfencedStoreError
from piton.run.streams import PIECE_BYTES
from piton.store import DirectoryStore
from piton_sidecar.disk.tree import scan
from piton_sidecar.mirror import launch, open_file, rules, sync
from tests.mirror.rig import Rig
from tests.support.runs import archive


def outage(method, key):
    if method in ("put", "put_body") and "/.heads/" not in key:
        raise UnavailableError("the store is down")


def test_news_in_a_large_directory_waits_but_not_past_a_flush(store, tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "pause_between_listings", lambda files: 10)
    rig = Rig(store, tmp_path)
    for name, wait, stored in (("a", 2, "a"), ("b", 2, "a"), ("c", 8, "abc"), ("d", 2, "abc")):
        rig.write(name, b"\0")
        rig.wait(wait)
        assert "".join(rig.plain()) == stored
    rig.sync(flush=True)
    assert "".join(rig.plain()) == "abcd"


def test_a_finished_file_is_a_plain_object_under_its_own_path(store, tmp_path):
    rig, large = Rig(store, tmp_path), os.urandom(PIECE_BYTES + 1)
    files = {"step-1/a.bin": b"\0one", "empty.bin": b"", "large.bin": large, "doc.json": b"{}"}
    for name, data in files.items():
        rig.write(name, data)
    rig.sync()
    assert rig.mirror.pending_bytes == len(large) + 6
    rig.wait()
    assert rig.objects() == [f"samples/node-0/0001-abc/{name}" for name in sorted(files)]
    assert rig.plain() == files
    assert (rig.mirror.pending_bytes, rig.sync()) == (0, None)


def test_nothing_replaces_earlier_content(store, tmp_path):
    first = Rig(store, tmp_path / "first")
    rigs = [first, first, Rig(store, tmp_path / "second"), Rig(store, tmp_path / "b", node="n1")]
    for number, rig in enumerate(rigs):
        rig.write("sample.bin", b"\0%d" % number)
        rig.wait()
    assert {key: store.get(key) for key in first.objects()} == {
        "samples/node-0/0001-abc/sample.bin": b"\x000",
        "samples/node-0/0001-abc.v2/sample.bin": b"\x001",
        "samples/node-0/0002-abc/sample.bin": b"\x002",
        "samples/n1/0001-abc/sample.bin": b"\x003",
    }


def test_two_live_mirrors_with_the_same_names_keep_apart(spy, tmp_path):
    rigs = [Rig(spy, tmp_path / name) for name in "ab"]
    for number, rig in enumerate(rigs):
        rig.write("x.bin", b"%d" % number)
        rig.sync()
    for rig in rigs:
        rig.wait()
    assert rigs[0].contents() == [("x.bin", b"0"), ("x.bin", b"1")]


def test_a_name_may_be_a_file_and_later_a_folder(store, tmp_path):
    rig = Rig(store, tmp_path)
    path = rig.write("a", b"file")
    rig.wait()
    path.unlink()
    rig.write("a/b", b"below")
    rig.wait()
    assert sorted(rig.contents()) == [("a", b"file"), ("a/b", b"below")]


def test_any_legal_name_is_stored(store, tmp_path):
    names = [
        "a b+c&d?#.bin",
        "100%41",
        "new\nline",
        "\x1b[2J",
        "é漢",
        "back\\slash",
        " ",
        "xl.meta",
    ]
    names += [os.fsdecode(b"\xff\xfe"), "n" * 251 + ".log", "/".join(["d" * 200] * 6), "a/.heads"]
    names += ["x.piece-000000000000-000000000009", ".piton-tmp-1"]
    rig = Rig(store, tmp_path)
    for number, name in enumerate(names):
        rig.write(name, b"%d\n" % number)
    with rig.open("n" * 251 + ".log"):
        rig.wait()
        rig.sync(final=True)
    assert sorted(int(data) for data in rig.plain().values()) == list(range(len(names)))


def test_half_written_files_wait_and_never_pass_for_finished(spy, tmp_path):
    rig = Rig(spy, tmp_path)
    rig.write("cut.npz", archive(0)[:500])
    rig.write("cut.png", b"\x89PNG\r\n\x1a\n\0\0")
    rig.write("cut.json", b'{\n  "a": [1],\n')
    for name in ("a.png.tmp", "b.part", "staging.tmp/c.png", ".nfs00000000ab", "tmpab12cd34.png"):
        rig.write(name, b"\0")
    with rig.open("open.bin") as file:
        file.write(b"\0half")
        rig.wait(100)
        assert rig.contents() == []
        rig.sync(final=True)
    salvaged = ["cut.json", "cut.npz", "cut.png", "open.bin"]
    assert sorted(dict(rig.contents())) == [*salvaged, "tmpab12cd34.png"]
    assert list(rig.plain()) == ["tmpab12cd34.png"]


def test_a_file_is_stored_once_its_writer_closes_it(spy, tmp_path):
    rig = Rig(spy, tmp_path)
    with rig.open("a.npz") as file:
        file.write(archive(0))
        rig.wait(100)
    rig.wait(6)
    assert rig.plain() == {"a.npz": archive(0)}


def test_where_writers_cannot_be_seen_files_wait_longer(spy, tmp_path, monkeypatch):
    for module in (sync, open_file):
        monkeypatch.setattr(module, "is_open_for_writing", lambda path: None)
    rig = Rig(spy, tmp_path, delete_after_upload=True)
    rig.write("a.bin", b"\0")
    rig.write("b.jsonl", b"1\n")
    rig.wait(3)
    assert rig.contents() == [("b.jsonl", b"1\n")]
    rig.wait(10)
    assert (list(rig.plain()), len(os.listdir(rig.directory))) == (["a.bin"], 2)
    rig.wait(100)
    assert os.listdir(rig.directory) == ["b.jsonl"]


def test_links_and_pipes_lead_nowhere(spy, tmp_path):
    rig = Rig(spy, tmp_path)
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/a.bin").write_bytes(b"private")
    (rig.directory / "link").symlink_to(tmp_path / "outside/a.bin")
    os.mkfifo(rig.directory / "pipe")
    rig.write("folder/a.bin", b"listed")
    tree = scan(rig.directory)
    shutil.rmtree(rig.directory / "folder")
    (rig.directory / "folder").symlink_to(tmp_path / "outside")
    rig.mirror.sync(tree, final=True)
    assert rig.contents() == []


def test_a_large_file_rewritten_during_its_upload_is_not_stored_torn(spy, tmp_path):
    rig, size = Rig(spy, tmp_path), PIECE_BYTES + 1
    rig.write("a.bin", b"A" * size)

    def rewrite(method, key):
        if method == "put_body" and spy.calls[method] == 1:
            rig.write("a.bin", b"B" * (size + 1))

    spy.before = rewrite
    rig.wait(5)
    assert rig.contents() == [("a.bin", b"B" * (size + 1))]


@pytest.mark.parametrize("size", [1, PIECE_BYTES + 1])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_an_outage_neither_repeats_a_file_nor_uses_up_max(spy, tmp_path, size, moment):
    rig = Rig(spy, tmp_path, max=2)
    rig.write("a.bin", bytes(size))
    setattr(spy, moment, outage)
    with pytest.raises(UnavailableError):
        rig.sync(final=True)
    assert rig.mirror.pending_bytes == size
    with suppress(UnavailableError):
        rig.sync(final=True)
    setattr(spy, moment, lambda method, key: None)
    rig.write("b.bin", b"b")
    rig.wait()
    assert rig.contents() == [("a.bin", bytes(size)), ("b.bin", b"b")]


def test_an_unreadable_file_is_named_and_holds_up_no_other(spy, tmp_path, monkeypatch):
    rig, real = Rig(spy, tmp_path), os.open

    def refuse(path, *args, **options):
        if path == "a.bin":
            raise PermissionError(13, "Permission denied")
        return real(path, *args, **options)

    rig.write("a.bin", b"a")
    rig.write("b.bin", b"b")
    monkeypatch.setattr(os, "open", refuse)
    with pytest.raises(DiskError, match=r"a\.bin: Permission denied"):
        rig.wait()
    with pytest.raises(DiskError):
        rig.sync(final=True)
    assert rig.plain() == {"b.bin": b"b"}


def test_a_store_without_put_if_absent_still_gets_samples(tmp_path):
    class Unfenced(DirectoryStore):
        def put(self, key, data, *, if_absent=False):
            if if_absent:
                raise UnfencedStoreError("not implemented")
            super().put(key, data)

    rig = Rig(Unfenced(tmp_path / "bucket"), tmp_path)
    rig.write("a.bin", b"a")
    rig.wait()
    assert rig.plain() == {"a.bin": b"a"}


def test_samples_wait_while_a_checkpoint_goes_first(spy, tmp_path):
    busy = [True]
    rig = Rig(spy, tmp_path, hooks={"should_yield": lambda: busy[0]})
    rig.write("a.bin", b"a")
    rig.wait()
    assert rig.contents() == []
    busy[0] = False
    rig.wait()
    assert rig.plain() == {"a.bin": b"a"}


def test_a_flush_stores_what_is_whole_without_waiting(spy, tmp_path):
    rig = Rig(spy, tmp_path)
    rig.write("a.bin", b"a")
    with rig.open("b.jsonl") as file:
        file.write(b"1\n2")
        rig.sync(flush=True)
    assert rig.contents() == [("a.bin", b"a"), ("b.jsonl", b"1\n")]


def test_an_idle_mirror_makes_no_request(spy, tmp_path):
    rig = Rig(spy, tmp_path)
    rig.write("a.bin", b"a")
    with rig.open("b.jsonl") as file:
        file.write(b"1\n")
        rig.wait()
        spy.calls.clear()
        rig.wait(100)
    assert not spy.calls


def test_memory_does_not_grow_with_the_samples_that_have_passed(tmp_path, monkeypatch):
    class Sink(DirectoryStore):
        folders = set()  # noqa: RUF012

        def put(self, key, data, *, if_absent=False):
            self.folders.update(re.findall(r"node-0/([^/]+)/", key))

    monkeypatch.setattr(launch, "MAX_NAMES", 60)
    monkeypatch.setattr(launch, "RECENT_OBJECTS", 10)
    rig, used = Rig(Sink(tmp_path / "bucket"), tmp_path, delete_after_upload=True), []
    tracemalloc.start()
    try:
        for batch in range(6):
            for number in range(60):
                rig.write(f"{batch}-{number}.bin", b"\0")
            rig.sync(flush=True)
            ours = tracemalloc.take_snapshot().filter_traces(
                [tracemalloc.Filter(True, "*/mirror/*")]
            )
            used.append(len(ours.traces))
    finally:
        tracemalloc.stop()
    assert (len(Sink.folders), os.listdir(rig.directory)) == (6, [])
    assert used[-1] < used[1] + 120
