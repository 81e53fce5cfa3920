"""Trainers that rename their earlier saves to make way for the next."""

import pytest

from tests.trainers.rig import Sidecar
from tests.trainers.story import MARKER, Story, files, listed

NAMES = ("model.pkl", "optim.pkl")


def write(story, n, folder, marker):
    for name in (*NAMES, *["DONE"] * marker):
        story.save(n, f"{folder}/{name}", pause=0.05)


def rename(story, source, target):
    if any(path.startswith(f"{source}/") for path in story.paths):
        story.do("rename", source, target, seconds=0.05)


def swap(story, n, marker, staging="ckpt.new", retired="ckpt.old"):
    write(story, n, staging, marker)
    rename(story, "ckpt", retired)
    rename(story, staging, "ckpt")
    story.remove(retired)
    return "ckpt"


def swap_unrelated_names(story, n, marker):
    return swap(story, n, marker, "staging", "previous")


def shift(story, n, marker):
    story.remove("ckpt.2")
    rename(story, "ckpt.1", "ckpt.2")
    rename(story, "ckpt.0", "ckpt.1")
    write(story, n, "ckpt.0", marker)
    return "ckpt.0"


def keep_the_previous(story, n, marker):
    story.remove("previous")
    rename(story, "current", "previous")
    write(story, n, "current", marker)
    return "current"


@pytest.mark.parametrize("habit", [swap, swap_unrelated_names, shift, keep_the_previous])
@pytest.mark.parametrize("marker", [False, True])
@pytest.mark.parametrize("pause", [2, 7, 600])
@pytest.mark.parametrize("upload_seconds", [0.01, 0.5])
def test_a_renamed_save_is_no_new_one(habit, marker, pause, upload_seconds):
    settings = {"keep": {"last": 2}, "upload_seconds": upload_seconds, **(MARKER if marker else {})}
    story, bucket, seen = Story(), None, set()

    def number_in(restored, folder):
        found = [n for n in range(1, 9) for path in NAMES if _has(restored, n, f"{folder}/{path}")]
        assert len(found) in (0, 2), f"{folder} is half a save"
        assert len(set(found)) < 2, f"{folder} mixes saves"
        return max(found, default=0)

    def after_a_kill():
        restored = sidecar.restored() or {}
        if number_in(restored, folder) > 2:
            seen.add(number_in(restored, folder))
            assert not [path for path in restored if path.startswith(("ckpt.new", "staging"))]

    for numbers in ((1, 2, 3, 4, 5), (6, 7, 8)):
        sidecar = Sidecar(bucket, **settings)
        story = Story(sidecar.disk.now, sidecar.disk.contents())
        for n in numbers:
            story.wait(pause)
            folder = habit(story, n, marker)
        sidecar.after_commit, bucket = after_a_kill, sidecar.bucket
        sidecar.run(story.operations, rest=3)
        assert sidecar.restored() == sidecar.disk.contents()
    assert seen == {3, 4, 5, 6, 7, 8}


def _has(restored, number, path):
    return restored.get(path) == files(number, path)[path]


@pytest.mark.parametrize("order", [NAMES, NAMES[::-1]])
def test_a_reused_inode_number_is_no_rename(order):
    story = Story()
    for name in NAMES:
        story.do("append", f"step_1/{name}", b"half")
    story.wait(1)
    story.remove("step_1")
    story.save(2, *(f"step_2/{name}" for name in order), pause=0)

    assert listed(story.exited()) == [("step_2", 2)]
