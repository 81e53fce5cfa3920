"""The files in the state directory through which a trainer and its sidecar talk."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

STATE_VARIABLE = "PITON_STATE_DIR"
CHECKPOINT_VARIABLE = "PITON_CHECKPOINT_DIR"
RESUME_FILE = "resume.json"
REQUEST_FILE = "save-request.json"
REPORT_PREFIX = "trainer-"
"""Each process has a report, NAME.json, and holds a lock on NAME.lock for as long as it lives."""


@dataclass(frozen=True)
class SaveRequest:
    """The sidecar asks for a save."""

    id: str
    """The same on all nodes."""
    pause_until: float = 0.0
    """Before a stop: after the save, wait for SIGTERM until this time."""


@dataclass(frozen=True)
class Report:
    """What one process of the trainer says of itself. Times are seconds since the epoch."""

    started_at: float
    listens: bool = False
    """It asks at each step whether to save."""
    ranks: int = 1
    """How many processes agree with it on the step, itself included. 0 if they cannot."""
    saving: bool = False
    failed: bool = False
    """Its last save raised an exception."""
    saves: int = 0
    """How many it has ended."""
    began_at: float = 0.0
    last_save: tuple[float, float] | None = None
    """When the last save that every rank has ended began and ended in this process."""
    last_step: int | None = None
    """The step that the trainer gave for that save."""
    served: str | None = None
    """The last request for which every rank has saved."""


def resume_from() -> Path | None:
    """The checkpoint that was restored. None on a fresh start, and when not run under Piton."""
    state = os.environ.get(STATE_VARIABLE)
    if not state:
        return None
    path = json.loads(Path(state, RESUME_FILE).read_bytes())["path"]
    return Path(path) if path else None


def read_request(state_dir: Path) -> SaveRequest | None:
    try:
        fields = json.loads((state_dir / REQUEST_FILE).read_bytes())
        return SaveRequest(str(fields["id"]), float(fields["pause_until"]))
    except (OSError, ValueError, LookupError, TypeError):
        return None


def say(message: str) -> None:
    """Not through `logging`, whose configuration is the trainer's."""
    sys.stderr.write(f"piton: {message}\n")
