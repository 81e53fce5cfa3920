"""How far this process's transfers have come. For display, not for decisions."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Meter:
    """`expected` is above `moved` exactly while bytes are on their way."""

    def __init__(self) -> None:
        self.expected = self.moved = 0
        self._lock = threading.Lock()

    @contextmanager
    def expecting(self, size: int) -> Iterator[Callable[[int], None]]:
        """Yields what to call with each count that has moved. The rest is written off."""

        def advance(count: int) -> None:
            nonlocal size
            with self._lock:
                size -= count
                self.moved += count

        with self._lock:
            self.expected += size
        try:
            yield advance
        finally:
            with self._lock:
                self.expected -= size


meter = Meter()
