"""The trainer's state directory: what it is told, and what it asks."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from piton.trainer import REQUEST_PREFIX, RESUME_FILE
from piton_sidecar.engine.chores import Chore
from piton_sidecar.engine.site import write_json


def tell_resume(
    state_dir: Path,
    mode: Literal["fresh", "resume", "init"],
    path: str | None = None,
    step: int | None = None,
) -> None:
    link = state_dir / "resume"
    link.unlink(missing_ok=True)
    if path:
        link.symlink_to(path)
    write_json(state_dir / RESUME_FILE, {"mode": mode, "path": path, "step": step})


class Waiters:
    """Calls of `piton.wait_until_stored`. Each is a file, and removing it is the answer."""

    def __init__(self, state_dir: Path, chores: Sequence[Chore]) -> None:
        self._state_dir = state_dir
        self._chores = chores
        self._taken: list[str] = []
        self._chores_asked = False

    def take(self) -> bool:
        """Whether somebody waits. If so, the caller looks at the disk afresh."""
        if not self._taken and self._state_dir.is_dir():
            self._taken = [n for n in os.listdir(self._state_dir) if n.startswith(REQUEST_PREFIX)]
        return bool(self._taken)

    def answer(self) -> None:
        """Called whenever the checkpoints are stored; answers once the chores have caught up."""
        if not self._taken:
            return
        if not self._chores_asked:
            self._chores_asked = True
            for chore in self._chores:
                chore.ask_to_catch_up()
        if all(chore.caught_up for chore in self._chores):
            for name in self._taken:
                (self._state_dir / name).unlink(missing_ok=True)
            self._taken, self._chores_asked = [], False
