"""Where a role runs, and under what name."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from piton.config import Job
from piton.run import Holder
from piton.store import Store


@dataclass(frozen=True)
class NodeConfig:
    job: Job
    holder: Holder
    work_dir: Path
    """Private, on the same mount as the checkpoints. It may outlive the pod."""
    state_dir: Path
    rank: int = 0
    paths: Mapping[str, str] = field(default_factory=dict)
    """Where this process finds the trainer's directories, if that is elsewhere."""
    session_file: Path | None = None
    """Lives as long as the trainer can, so a restarted sidecar knows that it is one."""
    dead_token: str | None = None
    """An earlier holder of the lock that is known to have ended."""
    open_permissions: bool = False

    def local(self, path: str) -> Path:
        return Path(self.paths.get(path, path))

    def make_directories(self) -> None:
        job = self.job
        used = [*job.watched_paths().values(), *(item.path for item in job.inputs)]
        for directory in (self.state_dir, *map(self.local, used)):
            directory.mkdir(parents=True, exist_ok=True)
            if self.open_permissions and directory.stat().st_mode & 0o777 != 0o777:
                directory.chmod(directory.stat().st_mode | 0o777)
        self.work_dir.mkdir(parents=True, exist_ok=True)

    def session(self) -> "Session":
        saved = read_json(self.session_file) if self.session_file else None
        return Session(**saved) if saved else Session()

    def save_session(self, generation: str, *, started: bool) -> None:
        if self.session_file:
            write_json(self.session_file, {"generation": generation, "started": started})


@dataclass(frozen=True)
class Session:
    generation: str | None = None
    started: bool = False
    """The trainer may be running, so nothing may be restored."""


class Role(Protocol):
    store: Store

    def start(self) -> None:
        """Return when the trainer may start."""

    def run(self) -> None:
        """Work until the trainer has ended and all is flushed, or raise."""

    def close(self) -> None:
        """Always called, last. It does not raise."""


def read_json(path: Path) -> Any:
    """None for a file that is absent, or that a power cut tore."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def write_json(path: Path, value: object) -> None:
    """Atomic. The directory may be the trainer's, so a link at either name is not followed."""
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.unlink(missing_ok=True)
    with temporary.open("x") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(json.dumps(value))
    temporary.replace(path)
