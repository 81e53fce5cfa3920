"""How the ranks agree, through the key-value store of PyTorch's process group.

No call here blocks, and none is a collective, so a rank that takes no part cannot hang the others.
"""

from __future__ import annotations

import os
import sys
from typing import Any

_CANCELLED = -1


class Ranks:
    """A group of one, which agrees with itself at once."""

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self._decisions: dict[str, int] = {}

    def arrive(self, key: str) -> None:
        """Each rank calls it once for a key."""

    def all_arrived(self, key: str) -> bool:
        return True

    def vote(self, key: str, step: int) -> None:
        """Name the earliest step at which this rank can save. The highest of all is chosen."""
        self._decide(key, step)

    def cancel(self, key: str) -> None:
        """It has no effect if a step has been chosen."""
        self._decide(key, _CANCELLED)

    def decision(self, key: str) -> int | None:
        """The step, or a negative number if it was cancelled. Every rank reads the same."""
        return self._decisions.get(key)

    def _decide(self, key: str, step: int) -> None:
        self._decisions.setdefault(key, step)


class TorchRanks(Ranks):
    def __init__(self, distributed: Any) -> None:
        super().__init__(distributed.get_world_size())
        self._rank = distributed.get_rank()
        self._distributed = distributed
        # torchrun keeps its store when it restarts the workers.
        self._prefix = f"piton/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"

    @property
    def _store(self) -> Any:
        """Not kept: a reference would hold the port after the group is destroyed."""
        return self._distributed.distributed_c10d._get_default_store()

    def arrive(self, key: str) -> None:
        self._add(f"{key}/arrived", 1)

    def all_arrived(self, key: str) -> bool:
        return self._add(f"{key}/arrived", 0) >= self.size

    def vote(self, key: str, step: int) -> None:
        self._add(f"{key}/vote/{self._rank}", step)
        if self._add(f"{key}/votes", 1) == self.size:
            self._decide(key, max(self._add(f"{key}/vote/{n}", 0) for n in range(self.size)))

    def decision(self, key: str) -> int | None:
        if not self._add(f"{key}/decided", 0):  # `get` would wait for a missing key.
            return None
        return int(self._store.get(f"{self._prefix}/{key}/decision"))

    def _decide(self, key: str, step: int) -> None:
        self._store.compare_set(f"{self._prefix}/{key}/decision", "", str(step))
        self._add(f"{key}/decided", 1)

    def _add(self, key: str, amount: int) -> int:
        return int(self._store.add(f"{self._prefix}/{key}", amount))


def find_ranks() -> Ranks:
    """Of size 0 for one of several processes that have no process group to agree through."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return TorchRanks(distributed) if distributed.get_world_size() > 1 else Ranks()
    return Ranks(1 if os.environ.get("WORLD_SIZE", "1") in ("", "1") else 0)
