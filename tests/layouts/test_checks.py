"""The structural checks, on files that the real libraries wrote."""

import io
import json
import os
import pickle
import random
import tracemalloc
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from piton_sidecar.formats import pickles
from piton_sidecar.formats.checks import check, flaw
from tests.layouts import files
from tests.support import public_data

STATE = {"global_step": 70000, "loss": 0.25, "model": {f"w{i}": torch.ones(3) for i in range(4)}}


def written(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


SAMPLES = {
    "a.pt": written(lambda file: torch.save(STATE, file)),
    "protocol4.pt": written(lambda file: torch.save(STATE, file, pickle_protocol=4)),
    "legacy.pt": written(lambda f: torch.save(STATE, f, _use_new_zipfile_serialization=False)),
    "a.safetensors": safetensors.numpy.save({"w": np.ones(9)}, {"step": "3"}),
    "a.npy": written(lambda file: np.save(file, np.ones((3, 4)))),
    "a.npz": written(lambda file: np.savez_compressed(file, a=np.ones(3), b=np.ones(2))),
    "a.pkl": pickle.dumps({"dots": b"." * 2000, "array": np.ones(3)}),
    "a.json": json.dumps({"a": [1, float("nan")], "b": "é}"}, ensure_ascii=False).encode(),
    "a.h5": files.hdf5(1),
    "nested.zip": files.zipped({"a": "1", "inner.pth": files.torch(1), "b": "2"}),
}


def look(name, content):
    return check(io.BytesIO(content), len(content), name)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_whole_file_passes_and_a_cut_at_any_byte_does_not(name):
    content = SAMPLES[name]
    assert look(name, content)[:2] == (None, True)
    assert [size for size in range(len(content)) if not look(name, content[:size]).flaw] == []


@pytest.mark.parametrize("name", ["a.pt", "protocol4.pt", "legacy.pt"])
def test_numbers_are_read_without_unpickling(name):
    assert look(name, SAMPLES[name]).facts == {"global_step": 70000, "loss": 0.25}


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_save_that_an_exception_interrupted_is_a_valid_zip_and_is_refused(
    tmp_path, monkeypatch, protocol
):
    class Interrupted(torch._C.PyTorchFileWriter):
        def write_record(self, name, *arguments):
            if name == "data/2":
                raise KeyboardInterrupt
            super().write_record(name, *arguments)

    monkeypatch.setattr(torch._C, "PyTorchFileWriter", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        torch.save(STATE, tmp_path / "a.pt", pickle_protocol=protocol)
    assert zipfile.ZipFile(tmp_path / "a.pt").testzip() is None
    assert flaw(tmp_path / "a.pt") == "was interrupted: the zip lacks 2 of its 4 tensors"


def test_a_save_that_could_not_be_pickled_is_refused(tmp_path):
    with pytest.raises((AttributeError, pickle.PicklingError)):
        torch.save(lambda: 0, tmp_path / "a.pt")
    assert flaw(tmp_path / "a.pt") == "was interrupted: the zip lacks data.pkl"


def test_a_torch_file_without_checksums_passes(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(STATE, tmp_path / "a.pt")
    assert flaw(tmp_path / "a.pt") is None


@pytest.mark.parametrize(
    ("name", "members"),
    [("a.keras", ["metadata.json", "config.json"]), ("ppo_8_steps.zip", ["data", "policy.pth"])],
)
def test_a_zip_without_its_last_member_is_refused(name, members):
    assert "interrupted" in look(name, files.zipped(dict.fromkeys(members, "x"))).flaw


def test_hdf5_that_was_never_closed_is_refused():
    content = bytearray(files.hdf5(1))
    content[11] = 1
    assert "never closed" in look("a.h5", bytes(content)).flaw


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pkl", written(lambda file: joblib.dump({"a": np.arange(999)}, file))),
        ("two.pkl", pickle.dumps(1) + pickle.dumps(2)),
        ("lines.json", b'{"a": 1}\n{"a": 2}\n'),
        ("typed.json", b'\xef\xbb\xbf{"a": 1}\r\n\r\n'),
        ("objects.npy", written(lambda file: np.save(file, np.array([{}, None])))),
        ("__0_0.distcp", SAMPLES["a.pt"] * 2),
        ("vectors.index", b"another format"),
        ("DONE", b""),
        ("tokens.bin", np.full(999, 640, np.uint16).tobytes()),
        ("offsets.bin", np.array([70_000, 123, 5], np.int64).tobytes()),
        ("offsets2.bin", np.array([70_000, 0x227B, 5], np.int64).tobytes()),
        ("header-then-raw.pkl", pickle.dumps({"n": 9}) + b"\x80\x04B\xff\xff\xff\x7f" * 9),
        ("comment.json", b'{\n  // the rate\n  "lr": 1\n}\n'),
        ("comma.json", b'{"lr": 1,}'),
        ("repr.json", str({"lr": None}).encode()),
        ("latin.json", '{"a": "é"}'.encode("latin-1")),
        ("wide.json", '{"a": 1}'.encode("utf-16")),
        ("long.json", b"[" + b"1" * 5000 + b"]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_whole_file_that_resembles_a_cut_one_passes(name, content):
    assert look(name, content).flaw is None


@pytest.mark.parametrize("name", ["shard.dat", "weights.bin", "model.ckpt"])
def test_raw_bytes_that_begin_like_a_pickle_pass(name):
    chance = random.Random(0)
    contents = [bytes([0x80, chance.randint(2, 5)]) + chance.randbytes(200) for _ in range(5000)]
    assert [content for content in contents if look(name, content).flaw] == []


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize(
    "value", [{"w": b"." * 99}, [1.5] * 20, (1, "a" * 99), np.ones(9), Path("a" * 99)], ids=type
)
def test_a_cut_pickle_is_known_under_any_name(protocol, value):
    content = pickle.dumps(value, protocol)
    assert "cut off" in look("state", content[:-1]).flaw
    assert "cut off" in look("state", content + content[:-1]).flaw


def test_cut_safetensors_are_known_under_any_name():
    assert "cut off" in look("weights.bin", SAMPLES["a.safetensors"][:-1]).flaw


@pytest.mark.parametrize("name", ["deepracer/front_facing_camera.pkl", "rlkit/ant_tasks.joblib"])
def test_published_pickles_pass(name):
    assert flaw(public_data(name)) is None


def test_nothing_is_unpickled(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(Makes(), tmp_path / "a.pt")
    (tmp_path / "b.pkl").write_bytes(pickle.dumps(Makes()))
    assert flaw(tmp_path / "a.pt") is flaw(tmp_path / "b.pkl") is None
    assert not (tmp_path / "made").exists()


def test_a_pipe_in_a_files_place_is_not_waited_on(tmp_path):
    os.mkfifo(tmp_path / "a.pt")
    assert flaw(tmp_path / "a.pt").startswith("cannot be read")


@st.composite
def damaged(draw):
    name = draw(st.sampled_from(sorted(SAMPLES)))
    content = bytearray(SAMPLES[name])
    for _ in range(draw(st.integers(1, 4))):
        at = draw(
            st.integers(0, len(content)) | st.integers(max(0, len(content) - 200), len(content))
        )
        noise = draw(st.binary(max_size=16) | st.sampled_from([b"\xff" * 8, bytes(8)]))
        content[at : at + draw(st.sampled_from([len(noise), 0, 10**6]))] = noise
    return name, bytes(content)


@given(damaged())
@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
def test_damaged_bytes_give_a_verdict_in_little_memory(sample):
    tracemalloc.start()
    try:
        verdict = look(*sample)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert verdict.flaw is None or verdict.flaw.startswith(("is ", "was "))
    assert peak < 4 << 20


@pytest.mark.parametrize(
    "head", [b"PK\x03\x04", b"\xff\xff\xff\xff\0\0\0\0{", b"\x80\x04\x8e" + b"\xff" * 8, b"["]
)
def test_a_huge_file_is_not_read_through(tmp_path, head):
    class Counting(io.FileIO):
        count = 0

        def read(self, size=-1):
            assert 0 <= size < 1 << 20
            self.count += size
            return super().read(size)

    (tmp_path / "a.json").write_bytes(head)
    os.truncate(tmp_path / "a.json", 1 << 36)
    with Counting(tmp_path / "a.json") as file:
        check(file, 1 << 36, "a.json")
    assert file.count < 1 << 20


def test_an_endless_pickle_is_given_up():
    file = io.BytesIO(b"\x80\x02" + b"N" * 10_000)
    assert pickles.scan(file, 10_002, budget=100).ending == "unknown"
    assert file.tell() < 200


def test_json_nested_without_end_gives_a_verdict():
    assert not look("a.json", b"[" * 200_000).checked
