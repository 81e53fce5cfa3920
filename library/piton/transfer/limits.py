"""How much to do at once, within the container's limits."""

import os
import resource
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

MAX_REQUESTS = 64
_MAX_LOOPS = 8
_CGROUP = Path("/sys/fs/cgroup")
_MOUNTS = Path("/proc/self/mountinfo")
_LOCAL_FILE_SYSTEMS = ("btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")
_MEMORY_PER_REQUEST = 4 * 2**20
"""Several times what a request uses, which leaves the rest of the limit to the process."""
_ADDRESS_SPACE_PER_THREAD = 256 * 2**20
"""For `ulimit -v`. A thread reserves 72 MiB for its stack and its heap, and the rest is spare."""


@dataclass(frozen=True, slots=True)
class Concurrency:
    requests: int
    """Small objects wait on round trips, so many are in flight."""
    streams: int
    """Large parts cost CPU. One core fills about eight connections of 80 MB/s over TLS."""
    loops: int
    """The threads that all of those share, each with an event loop."""


def usable_cores(cgroup: Path = _CGROUP) -> float:
    cores = float(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
    quota = _numbers(cgroup, "cpu.max") or _numbers(
        cgroup, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    )
    return min(cores, quota[0] / quota[1]) if len(quota) == 2 else cores


def default_concurrency(cgroup: Path = _CGROUP) -> Concurrency:
    cores, most = usable_cores(cgroup), MAX_REQUESTS
    for limit in _numbers(cgroup, "memory.max") or _numbers(cgroup, "memory/memory.limit_in_bytes"):
        most = min(most, limit // _MEMORY_PER_REQUEST)
    requests, streams = max(4, min(most, round(32 * cores))), max(2, min(most, round(8 * cores)))
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        requests = max(1, min(requests, address_space // _ADDRESS_SPACE_PER_THREAD))
    return Concurrency(requests, min(requests, streams), max(2, min(_MAX_LOOPS, round(cores))))


def is_on_local_disk(path: Path, mounts: Path = _MOUNTS) -> bool:
    """False on NFS, Lustre, FUSE and the like, where each file operation waits for a server."""
    with suppress(OSError):
        device = next(each for each in (path, *path.parents) if each.exists()).stat().st_dev
        for line in mounts.read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0] in _LOCAL_FILE_SYSTEMS
    return True


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """Empty where there is no limit: the file is absent, or says `max` or -1."""
    try:
        words = [word for name in names for word in (cgroup / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
