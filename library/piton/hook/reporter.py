"""One process's report to the sidecar."""

from __future__ import annotations

import fcntl
import json
import os
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from .files import REPORT_PREFIX, Report, say


class Reporter:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / f"{REPORT_PREFIX}{os.urandom(8).hex()}.json"
        self._alive = os.open(self._path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o644)
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(self._alive, fcntl.LOCK_EX)
        self._lock = threading.RLock()
        self._written: Report | None = None
        self._warned = False
        self.report = Report(started_at=time.time())

    def update(self, **changes: Any) -> None:
        """A write that fails is made up for by the next call, with or without changes."""
        with self._lock:
            report = self.report = replace(self.report, **changes) if changes else self.report
            if report is self._written:
                return
            staged = self._path.with_suffix(".tmp")
            try:
                staged.write_text(json.dumps(asdict(report)))
                staged.replace(self._path)
            except OSError as error:
                if not self._warned:
                    say(f"warning: cannot report to the sidecar: {error}")
                self._warned = True
            else:
                self._written = report

    def close(self) -> None:
        """In a forked child, which would otherwise keep its parent's report alive."""
        os.close(self._alive)
