"""Telling a dead writer from a slow one, without comparing two machines' clocks."""

import time
from collections.abc import Callable


class SilenceTimer:
    """Measures how long a heartbeat has stayed the same, by this process's monotonic clock."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._heartbeat: object = None
        self._since = 0.0

    def measure(self, heartbeat: object, asked: float) -> float:
        """`asked` is the time before the request, so our own pause does not count as silence."""
        if heartbeat != self._heartbeat:
            self._heartbeat, self._since = heartbeat, self._clock()
        return asked - self._since
