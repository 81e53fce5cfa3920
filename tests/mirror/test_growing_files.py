import os
import random
import shutil
from contextlib import nullcontext, suppress
from fnmatch import fnmatch
from functools import partial

import pytest

from piton.errors import AlreadyExistsError, DamagedError, UnavailableError
from piton.run.streams import PIECE_BYTES, Tail, read_stream
from piton.store import DirectoryStore
from piton_sidecar.mirror import copy, launch, rules
from tests.mirror.rig import Rig, event_record


@pytest.mark.parametrize("name", ["a.jsonl", "output-1.json", "progress.csv", "a.tsv"])
def test_a_table_is_stored_up_to_its_last_whole_line(store, tmp_path, name):
    rig = Rig(store, tmp_path, "logs")
    with rig.open(name) as file:
        for chunk, expected in [(b"1\r\n2", b"1\r\n"), (b"2\n33", b"1\r\n22\n")]:
            file.write(chunk)
            rig.wait()
            assert (rig.contents(), rig.plain()) == ([(name, expected)], {})
        assert rig.mirror.pending_bytes == 2
        rig.sync(final=True)
    assert rig.objects() == [f"logs/node-0/0001-abc/{name}"]
    assert rig.plain() == {name: b"1\r\n22\n33"}


@pytest.mark.parametrize("name", ["stdout", "train.log", "slurm-1.out"])
def test_a_log_waits_only_a_moment_for_the_end_of_a_line(store, tmp_path, name):
    rig = Rig(store, tmp_path, "logs")
    with rig.open(name) as file:
        file.write(b"1\r\n2")
        rig.wait(rules.TAIL_SECONDS / 2)
        assert rig.contents() == [(name, b"1\r\n")]
        rig.wait(rules.TAIL_SECONDS)
        assert (rig.contents(), rig.plain()) == ([(name, b"1\r\n2")], {})
        file.write(b"2\n33")
        rig.sync(final=True)
    assert (len(rig.objects()), rig.plain()) == (1, {name: b"1\r\n22\n33"})


@pytest.mark.parametrize(
    ("name", "record", "held_open"),
    [
        ("stderr", b"\r 12%|##   | 120/1000", True),
        ("train.log", b"\rstep 120", False),
        ("wandb/offline-run-1/run-a1b2.wandb", b":W&B\xe1\xbe\0\x07", True),
        ("wandb/offline-run-1/run-a1b2.wandb", b":W&B\xe1\xbe\0\x07", False),
        ("profile.trace", b"\0\x01\x02", True),
    ],
)
def test_a_log_with_no_lines_is_only_seconds_behind(spy, tmp_path, name, record, held_open):
    """A kill takes what is not stored, and the trainer never pauses."""
    rig, written = Rig(spy, tmp_path, "logs"), []
    rig.write(name, b"")
    with rig.open(name) if held_open else nullcontext():
        for _ in range(40):
            with rig.open(name) as file:
                file.write(record)
            rig.wait(0.25)
            written.append(record)
            assert dict(rig.contents()).get(name, b"").startswith(b"".join(written[:-16]))
    rig.sync(final=True)
    assert (len(rig.objects()), rig.plain()) == (1, {name: b"".join(written)})


def test_a_sample_that_is_not_closed_is_never_taken_for_a_log(spy, tmp_path):
    rig = Rig(spy, tmp_path)
    with rig.open("image.bin") as image, rig.open("story.txt") as story:
        image.write(b"\0half")
        story.write(b"half a li")
        rig.wait(20)
        assert rig.contents() == []


def test_a_line_cut_by_a_close_is_held_back_too(spy, tmp_path):
    rig = Rig(spy, tmp_path)
    rig.write("a.jsonl", b'{"a": 1}\n{"a"')
    rig.wait(20)
    assert rig.contents() == [("a.jsonl", b'{"a": 1}\n')]


def test_events_are_stored_up_to_the_last_whole_record(spy, tmp_path):
    rig, name = Rig(spy, tmp_path, "logs"), "events.out.tfevents.1.host"
    records = [event_record(b"\n" * size) for size in (5, 0, 300)]
    data = b"".join(records)
    ends = [sum(map(len, records[:count])) for count in range(4)]
    with rig.open(name) as file:
        for start in range(0, len(data), 17):
            file.write(data[start : start + 17])
            rig.wait()
            whole = max(end for end in ends if end <= start + 17)
            assert dict(rig.contents()).get(name, b"") == data[:whole]


def test_a_long_log_is_neither_sent_again_each_time_nor_left_in_crumbs(spy, tmp_path, monkeypatch):
    monkeypatch.setattr(copy, "MERGE_EVERY", 8)
    rig, lines = Rig(spy, tmp_path, "logs"), [b"step %03d\n" % step for step in range(50)]
    with rig.open("train.log") as file:
        for line in lines:
            file.write(line)
            rig.wait()
    assert rig.contents() == [("train.log", b"".join(lines))]
    assert b"".join(map(spy.get, rig.objects())) == b"".join(lines)
    assert len(rig.objects()) == 6 + 2
    assert spy.sent < 2 * 9 * 50


def test_a_logger_that_reopens_its_file_is_not_sent_whole_after_each_pause(spy, tmp_path):
    rig = Rig(spy, tmp_path, "logs")
    for _ in range(20):
        with rig.open("train.log") as file:
            file.write(b"line\n")
        rig.wait(100)
    assert rig.contents() == [("train.log", b"line\n" * 20)]
    assert spy.sent <= 21 * 5
    rig.sync(final=True)
    assert (len(rig.objects()), rig.plain()) == (1, {"train.log": b"line\n" * 20})


def test_a_backlog_and_a_huge_line_go_in_bounded_pieces(store, tmp_path):
    rig = Rig(store, tmp_path)
    data = (b"x" * 999 + b"\n") * 2500 + b"y" * (PIECE_BYTES + 5) + b"\n"
    with rig.open("a.json") as file:
        file.write(data + b"rest")
        rig.wait()
        assert rig.contents() == [("a.json", data)]
        assert max(info.size for info in store.list()) <= PIECE_BYTES
    rig.sync(final=True)
    assert (len(rig.objects()), rig.plain()) == (1, {"a.json": data + b"rest"})


@pytest.mark.parametrize("after", [b"", b"loss\n", b"loss\n3\n4\n", b"loss,lr\n1,\n2,\n3,1\n"])
@pytest.mark.parametrize("restart", [False, True])
def test_a_truncated_or_rewritten_file_leaves_the_history(spy, tmp_path, after, restart):
    rig = Rig(spy, tmp_path, "logs")
    with rig.open("metrics.csv") as file:
        file.write(b"loss\n1\n2\n")
        rig.wait()
    rig.write("metrics.csv", after)
    rig = Rig(spy, tmp_path, "logs") if restart else rig
    rig.sync(final=True)
    assert sorted(data for _, data in rig.contents()) == sorted([b"loss\n1\n2\n", after])


def test_an_edit_deep_inside_a_large_log_leaves_the_history(spy, tmp_path):
    rig, data = Rig(spy, tmp_path, "logs"), b"line\n" * copy.THOROUGH_BYTES
    with rig.open("a.log") as file:
        file.write(data)
        rig.wait()
    edited = data[:100_000] + b"LINE\n" + data[100_005:]
    rig.write("a.log", edited)
    rig.sync(final=True)
    assert {data for _, data in rig.contents()} == {data, edited}


@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_a_restart_on_the_same_volume_repeats_no_record(store, tmp_path, ledger):
    rig = Rig(store, tmp_path)
    with rig.open("a.json") as file:
        file.write(b"1\n")
        rig.wait()
        file.write(b"2\n")
        if ledger == "lost":
            shutil.rmtree(tmp_path / "work")
        rig = Rig(store, tmp_path)
        rig.wait()
        assert rig.contents() == [("a.json", b"1\n2\n")]
    rig.sync(final=True)
    assert (len(rig.objects()), rig.plain()) == (1, {"a.json": b"1\n2\n"})


def test_no_piece_passes_for_a_json_file(spy, tmp_path):
    """Ray's reader takes every `*.json` and `*.zip` of a folder."""
    rig = Rig(spy, tmp_path)
    with rig.open("output-1.json") as file:
        file.write(b"{}\n")
        rig.wait()
    keys = [info.key for info in spy.list()]
    assert len(keys) == 2
    assert not [key for key in keys if fnmatch(key, "*.json") or fnmatch(key, "*.zip")]


def test_a_reader_copes_with_pieces_that_are_replaced_under_it(store, tmp_path):
    rig = Rig(store, tmp_path)
    with rig.open("a.jsonl") as file:
        for line in (b"1\n", b"2\n"):
            file.write(line)
            rig.wait()
        chunks = read_stream(store, rig.streams()[0])
        assert next(chunks) == b"1\n"
        file.write(b"3\n")
    rig.sync(final=True)
    assert list(chunks) == [b"2\n"]


def test_a_missing_piece_is_damage_and_not_a_shorter_file(spy, tmp_path):
    rig = Rig(spy, tmp_path)
    with rig.open("a.jsonl") as file:
        for line in (b"1\n", b"2\n", b"3\n"):
            file.write(line)
            rig.wait()
    spy.delete([rig.objects()[1]])
    with pytest.raises(DamagedError, match=r"a\.jsonl lacks the bytes from 2 on"):
        rig.contents()


def test_following_costs_one_request_when_idle_and_lists_no_old_samples(spy, tmp_path):
    rigs, tail = [Rig(spy, tmp_path / name, node=name) for name in "abc"], Tail(spy)
    for rig in rigs:
        rig.write("old.bin", b"old")
        rig.wait()
    assert len(tail.poll()) == 3
    spy.calls.clear()
    assert (tail.poll(), spy.calls) == ([], {"list": 1})
    rigs[1].write("new.bin", b"new")
    rigs[1].wait()
    spy.calls.clear()
    assert [stream.key for stream in tail.poll()] == ["samples/b/0001-abc/new.bin"]
    assert spy.calls == {"list": 1, "get": 1}


def test_following_finds_what_no_head_announces(spy, tmp_path):
    rig, tail = Rig(spy, tmp_path), Tail(spy)
    rig.write("a.bin", b"a")
    rig.wait()
    tail.poll()
    spy.put("samples/node-0/0001-abc/b.bin", b"b")
    assert [stream.path for stream in tail.poll(rescan=True)] == ["b.bin"]
    spy.put("samples/node-0/0001-abc/c.bin", b"c")
    spy.put("samples/.heads/node-0/0001-abc", b"not JSON")
    assert [stream.path for stream in tail.poll()] == ["c.bin"]


@pytest.mark.parametrize("seed", range(12))
def test_under_random_faults_a_follower_gets_each_line_once(spy, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(copy, "MERGE_EVERY", 3)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    chance, rig = random.Random(seed), Rig(spy, tmp_path)
    tail, got, lines = Tail(spy._store), {}, []

    def fault(method, key):
        if chance.random() < 0.1:
            raise UnavailableError("lost")

    def follow(**options):
        for stream in tail.poll(**options):
            have = got.setdefault(stream.key, b"")
            got[stream.key] += b"".join(read_stream(spy._store, stream, len(have)))

    spy.before = spy.after = fault
    file = rig.open("a.jsonl")
    for number in range(60):
        lines.append(b"%d\n" % number)
        file.write(lines[-1])
        with suppress(UnavailableError):
            rig.wait(chance.choice([0.1, 2, 2, 10]))
        if chance.random() < 0.2:
            file.close()
            with suppress(UnavailableError):
                rig.wait(12)
            file = rig.open("a.jsonl")
        if chance.random() < 0.1:
            rig = Rig(spy, tmp_path)
        follow()
    file.close()
    spy.before = spy.after = lambda method, key: None
    rig.sync(final=True)
    follow(rescan=True)
    assert list(got.values()) == [b"".join(lines)]
    assert (len(rig.objects()), rig.plain()) == (1, {"a.jsonl": b"".join(lines)})


def test_a_put_that_lands_late_cannot_shorten_a_file(tmp_path):
    late = []

    class Slow(DirectoryStore):
        def put(self, key, data, *, if_absent=False):
            if key.endswith("a.jsonl") and not late:
                late.append(partial(super().put, key, data, if_absent=if_absent))
                raise UnavailableError("timed out")
            super().put(key, data, if_absent=if_absent)

    rig = Rig(Slow(tmp_path / "bucket"), tmp_path)
    rig.write("a.jsonl", b"1\n")
    with pytest.raises(UnavailableError):
        rig.wait()
    rig.write("a.jsonl", b"1\n2\n")
    rig.sync(final=True)
    with suppress(AlreadyExistsError):
        late[0]()
    assert rig.contents() == [("a.jsonl", b"1\n2\n")]


def test_a_reader_that_fell_behind_the_head_misses_nothing(spy, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "RECENT_OBJECTS", 2)
    rig, tail = Rig(spy, tmp_path), Tail(spy)
    for names in ("a", "bcdef"):
        for name in names:
            rig.write(name, b"\0")
        rig.wait()
        assert "".join(stream.path for stream in tail.poll()) == names
