"""`every`, `max` and `deleteAfterUpload`, and what a restart does to them."""

import os
import shutil

import pytest

from piton.errors import UnavailableError
from piton.store import DirectoryStore
from piton_sidecar.mirror.open_file import OpenFile
from tests.mirror.rig import Rig
from tests.mirror.test_finished_files import outage


def write_samples(rig, numbers):
    for number in numbers:
        rig.write(f"sample_{number}.bin", b"%d" % number)
    rig.wait()


def stored(rig):
    return sorted(int(data) for _, data in rig.contents())


@pytest.mark.parametrize("volume", ["first", "another"])
def test_every_and_max_count_across_restarts(store, tmp_path, volume):
    write_samples(Rig(store, tmp_path / "first", every=3, max=5), range(1, 12))
    rig = Rig(store, tmp_path / volume, every=3, max=5)
    assert stored(rig) == [3, 6, 9]
    write_samples(rig, range(12, 30))
    assert stored(rig) == [3, 6, 9, 12, 15]


def test_max_holds_when_a_kill_came_before_the_count_was_announced(spy, tmp_path):
    write_samples(Rig(spy, tmp_path / "first", max=3), [1, 2])
    spy.put("samples/.heads/node-0/0001-abc", b"{}")
    rig = Rig(spy, tmp_path / "second", max=3)
    write_samples(rig, [3, 4, 5])
    assert stored(rig) == [1, 2, 3]


def test_max_of_zero_stores_nothing(spy, tmp_path):
    rig = Rig(spy, tmp_path, max=0)
    write_samples(rig, [1])
    rig.sync(final=True)
    assert (list(spy.list()), rig.mirror.pending_bytes) == ([], 0)


def test_a_growing_file_counts_once(spy, tmp_path):
    rig = Rig(spy, tmp_path, every=2)
    with rig.open("a.jsonl") as a, rig.open("b.jsonl") as b:
        for _ in range(3):
            a.write(b"a\n")
            b.write(b"b\n")
            rig.wait()
    rig.sync(final=True)
    assert rig.contents() == [("b.jsonl", b"b\n" * 3)]


@pytest.mark.parametrize("ledger", ["kept", "lost", "torn"])
def test_files_on_a_surviving_volume_are_not_stored_again(spy, tmp_path, ledger):
    first = Rig(spy, tmp_path)
    write_samples(first, [1, 2])
    first.write("sample_2.bin", b"3")
    if ledger == "lost":
        shutil.rmtree(tmp_path / "work")
    elif ledger == "torn":
        next((tmp_path / "work").iterdir()).write_bytes(b'7\n["sample_1.bin", "sam\0\xff')
    spy.calls.clear()
    rig = Rig(spy, tmp_path)
    rig.sync(final=True)
    assert spy.calls["open"] == (1 if ledger == "kept" else 2)
    assert stored(rig) == [1, 2, 3]


def test_the_ledger_is_not_believed_once_the_bucket_is_emptied(tmp_path):
    store = DirectoryStore(tmp_path / "bucket")
    write_samples(Rig(store, tmp_path), [1, 2])
    shutil.rmtree(tmp_path / "bucket")
    rig = Rig(store, tmp_path)
    rig.sync(final=True)
    assert stored(rig) == [1, 2]


def test_only_what_is_finished_and_stored_is_deleted(spy, tmp_path):
    rig = Rig(spy, tmp_path, delete_after_upload=True, max=2)
    with rig.open("a.jsonl") as file:
        file.write(b"0\n")
        rig.wait()
        spy.before = outage
        with pytest.raises(UnavailableError):
            write_samples(rig, [1, 2])
        assert len(os.listdir(rig.directory)) == 3
        spy.before = lambda method, key: None
        rig.wait(100)
        assert sorted(os.listdir(rig.directory)) == ["a.jsonl", "sample_2.bin"]
    rig.wait(10)
    assert os.listdir(rig.directory) == ["sample_2.bin"]
    assert rig.plain() == {"a.jsonl": b"0\n", "sample_1.bin": b"1"}


def test_a_file_stored_just_before_a_kill_is_deleted_after_the_restart(spy, tmp_path):
    write_samples(Rig(spy, tmp_path), [1])
    rig = Rig(spy, tmp_path, delete_after_upload=True)
    rig.wait()
    assert (os.listdir(rig.directory), stored(rig)) == ([], [1])


def test_a_name_used_again_after_its_deletion_is_a_new_sample(spy, tmp_path):
    rig = Rig(spy, tmp_path, delete_after_upload=True)
    write_samples(rig, [1])
    write_samples(rig, [1])
    assert stored(rig) == [1, 1]


@pytest.mark.parametrize("act", ["append", "replace"])
def test_a_write_that_races_the_deletion_is_not_lost(spy, tmp_path, monkeypatch, act):
    rig, real, raced = Rig(spy, tmp_path, delete_after_upload=True), OpenFile._is_idle_at, []

    def race(self, path):
        idle = real(self, path)
        if not raced:
            raced.append(path)
            if act == "append":
                with rig.open("a.jsonl") as file:
                    file.write(b"2\n")
            else:
                rig.write("b.tmp", b"2\n").replace(path)
        return idle

    monkeypatch.setattr(OpenFile, "_is_idle_at", race)
    rig.write("a.jsonl", b"1\n")
    rig.wait(30)
    assert b"".join(sorted(data for _, data in rig.contents())) == b"1\n2\n"
    assert os.listdir(rig.directory) == []
