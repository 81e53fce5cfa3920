"""After the save that a stop notice asked for, further steps would be lost."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

from .files import read_request


class Pause:
    """Made before the save, so that it also hears a SIGTERM that comes before `wait`."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._signalled = False
        self._handler = signal.getsignal(signal.SIGTERM)
        if self._handler not in (None, signal.SIG_IGN):
            with suppress(ValueError):  # This is not the main thread.
                signal.signal(signal.SIGTERM, self._on_sigterm)

    def wait(self) -> None:
        while not self._signalled:
            request = read_request(self._state_dir)
            if request is None or time.time() >= request.pause_until:
                return
            time.sleep(0.02)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        signal.signal(number, self._handler)
        if callable(self._handler):
            self._handler(number, frame)
        else:
            os.kill(os.getpid(), number)
            os._exit(128 + number)  # A container's first process is immune to the default action.
