"""Paced polling with a deadline."""

import logging
import time
from collections.abc import Callable

from piton.errors import WaitTimeoutError

log = logging.getLogger(__name__)

TRY_SECONDS = 10
"""How far apart Coach's tries are. Ours start closer together, and slow to that."""


def wait(done: Callable[[], bool], seconds: float, goal: str, state: Callable[[], str]) -> None:
    """Tries at least once. It logs one line, however long it waits."""
    end, pause = time.monotonic() + seconds, 0.0
    while not done():
        # Asked every time, since only repeated looks show that a writer is silent.
        found = state()
        if (left := end - time.monotonic()) <= 0:
            raise WaitTimeoutError(f"waited {seconds:g} s for {goal}: {found}")
        if not pause:
            log.info("waiting up to %g s for %s: %s", seconds, goal, found)
        pause = min(max(2 * pause, 0.25), TRY_SECONDS)
        time.sleep(min(pause, left))
