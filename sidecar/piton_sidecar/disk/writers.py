"""Whether any process, in any container, has a file open for writing."""

import ctypes
import errno
import fcntl
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LIBC = ctypes.CDLL(None)

# By statfs type: ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS, F2FS. Network file systems refuse
# leases on files that nobody is writing, and know nothing of other machines' writers.
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630, 0x2FC12FC1, 0xF2F52010}


def is_local(path: str | Path) -> bool:
    """Whether this kernel sees every write to the file system."""
    result = (ctypes.c_long * 32)()
    return _LIBC.statfs(os.fsencode(path), result) == 0 and result[0] & 0xFFFFFFFF in _LOCAL


def is_open_for_writing(path: str | Path) -> bool | None:
    """The kernel grants a read lease only if there is no writer. None: it cannot tell."""
    if not is_local(path):
        return None
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        # A writer that arrives during the lease signals us; SIGIO, the default, would kill.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        with _as_owner(os.fstat(descriptor).st_uid):
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            # Closing is not enough: a child forked meanwhile would keep the lease.
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return True if error.errno == errno.EAGAIN else None
    finally:
        os.close(descriptor)
    return False


@contextmanager
def _as_owner(owner: int) -> Iterator[None]:
    """Only the owner may lease; root in a container lacks CAP_LEASE. This is for one thread."""
    if owner == 0 or os.geteuid() != 0:
        yield
        return
    _LIBC.setfsuid(owner)
    try:
        yield
    finally:
        _LIBC.setfsuid(0)
