"""The pointers and markers in a checkpoint directory."""

import os
from collections.abc import Mapping
from pathlib import Path

from piton.coach_protocol import pointers
from piton.staging import staged_file


def read_pointers(directory: Path) -> dict[str, bytes]:
    """The more recent of TensorFlow's and Coach's comes first: a trainer may update only one."""
    paths = [path for name in pointers.NAMES if (path := directory / name).is_file()]
    paths.sort(key=lambda path: (path.name == pointers.DEEPRACER, -path.stat().st_mtime_ns))
    found = {}
    for path in paths:
        with path.open("rb") as file:
            found[path.name] = file.read(pointers.MAX_BYTES)
    return found


def current(directory: Path) -> str | None:
    """The name of the checkpoint that the directory points to."""
    return pointers.resolve(read_pointers(directory), str(directory), str(directory))


def point_to(directory: Path, name: str, stored: Mapping[str, bytes]) -> None:
    """Make every pointer that a trainer might consult name the local files."""
    if pointers.TENSORFLOW in stored or (directory / pointers.TENSORFLOW).is_file():
        text = pointers.tensorflow_pointer(name, stored.get(pointers.TENSORFLOW), str(directory))
        _replace(directory / pointers.TENSORFLOW, text)
    if coach := pointers.coach_pointer(name):
        _replace(directory / pointers.COACH, coach)
    else:
        (directory / pointers.COACH).unlink(missing_ok=True)


def _replace(path: Path, data: bytes) -> None:
    if not (path.is_file() and path.read_bytes() == data):
        with staged_file(path) as staged:
            staged.write_bytes(data)


def note_stored(marker: Path) -> None:
    """A time of 0 says that the bucket has had this marker. Writing it anew resets that."""
    os.utime(marker, (0, 0))


def was_stored(marker: Path) -> bool:
    return marker.exists() and marker.stat().st_mtime == 0


def mirror_marker(marker: Path, present: bool) -> None:
    if present and not was_stored(marker):
        marker.touch()
        note_stored(marker)
    elif not present and was_stored(marker):
        marker.unlink(missing_ok=True)
