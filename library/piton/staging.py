"""Writing a file under a temporary name, so that it gets its own name only when it is whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def staged_file(path: Path, *, fsync: bool = False, replace: bool = True) -> Iterator[Path]:
    """Yields a path to write. It becomes `path` if the block ends well, and is removed if not."""
    # Beside its target, so that no rename crosses a mount. The sidecar ignores *.tmp.
    staged = path.with_name(f".piton-tmp-{os.urandom(8).hex()}.tmp")
    try:
        yield staged
        move_into_place(staged, path, fsync=fsync, replace=replace)
    finally:
        with suppress(OSError):
            staged.unlink()


def move_into_place(staged: Path, path: Path, *, fsync: bool = False, replace: bool = True) -> None:
    """Without `replace`, raise FileExistsError if the name is in use. That needs hard links."""
    if fsync:
        sync(staged)
    path.parent.mkdir(parents=True, exist_ok=True)
    if replace:
        staged.replace(path)
        return
    try:
        os.link(staged, path)
    except FileExistsError:
        # NFS resends a link whose reply was lost, and then meets the first one.
        if not staged.samefile(path):
            raise
    with suppress(OSError):
        staged.unlink()


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
