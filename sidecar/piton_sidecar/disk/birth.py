"""When a file was created."""

import ctypes
import os
import struct
from pathlib import Path

_STATX = getattr(ctypes.CDLL(None), "statx", None)
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800


def birth_ns(path: str | Path) -> int | None:
    """Overwriting leaves it alone. `os.stat` does not report it on Linux."""
    result = ctypes.create_string_buffer(256)
    if not _STATX or _STATX(
        _AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, result
    ):
        return None
    known, seconds, nanoseconds = struct.unpack_from("=I76xqI", result)
    return seconds * 10**9 + nanoseconds if known & _STATX_BTIME else None
