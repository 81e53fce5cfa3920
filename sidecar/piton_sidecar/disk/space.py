"""Saying what to free when a volume is full."""

import errno
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from piton.errors import DiskError
from piton_sidecar.disk.tree import scan

_NAMED = 5


@contextmanager
def explaining_a_full_disk(directories: Sequence[Path], work_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DiskError(
            f"the volume of {directories[0]} is full; {what_to_free(directories, work_dir)}"
        ) from error


def what_to_free(directories: Sequence[Path], work_dir: Path) -> str:
    sizes: Counter[Path] = Counter()
    for directory in (*directories, work_dir / "aside"):
        with suppress(DiskError):
            for path, stat in scan(directory).items():
                sizes[directory / path.partition("/")[0]] += stat.size
    largest = [f"{path} ({size:,} bytes)" for path, size in sizes.most_common(_NAMED) if size]
    if not largest:
        return "free space on it, or use a larger volume"
    return (
        f"use a larger one, or delete some of {', '.join(largest)}; "
        "the checkpoints that `piton ls` lists stay in the bucket"
    )
