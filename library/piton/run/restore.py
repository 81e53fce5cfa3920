"""Fetching a checkpoint with every byte verified, and falling back from damage."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from piton.errors import ConfigError, DamagedError, NotFoundError
from piton.run.entry import Checkpoint, Entry
from piton.run.journal import Journal
from piton.run.manifest import FileRecord, load_manifest, overlay
from piton.run.names import escape, unescape
from piton.store import Store
from piton.transfer import Download, Transfer

T = TypeVar("T")


@dataclass(frozen=True)
class Contents:
    """A checkpoint, with the others that the framework needs beside it."""

    checkpoint: Checkpoint
    files: dict[str, list[FileRecord]] = field(default_factory=dict)
    """By checkpoint id. Only the chosen one has pointers."""
    shape: tuple[str, ...] = ()

    def merged(self) -> list[FileRecord]:
        others = [
            f for id_, files in self.files.items() if id_ != self.checkpoint.id for f in files
        ]
        return overlay(others, self.files[self.checkpoint.id])


def load_contents(store: Store, entry: Entry, checkpoint: Checkpoint) -> Contents:
    manifest = load_manifest(store, checkpoint)
    files = {checkpoint.id: manifest.records()}
    for needed in filter(None, map(entry.find, checkpoint.needs)):
        records = load_manifest(store, needed).records()
        files.setdefault(needed.id, [file for file in records if not file.pointer])
    return Contents(checkpoint, files, tuple(map(unescape, manifest.shape)))


def select(entry: Entry, wanted: str, url: str) -> Checkpoint:
    """By id, or else the newest of that name."""
    named = [each for each in entry.checkpoints if each.name == escape(wanted.rstrip("/"))]
    found = entry.find(wanted) or (named[-1] if named else None)
    if found is None:
        raise ConfigError(f"{url} has no checkpoint {wanted!r}; `piton ls` lists them")
    return found


def newest_whole(
    journal: Journal,
    fetch: Callable[[Entry, Checkpoint], T],
    on_damage: Callable[[str], None],
    choices: Callable[[Entry], Sequence[Checkpoint]] = lambda entry: entry.checkpoints,
) -> T | None:
    """Fetch the last of `choices` that is not damaged. None only for a run with none at all."""
    damaged: dict[str, str] = {}
    entry = journal.newest()
    while entry and (listed := choices(entry)):
        chosen = next((each for each in reversed(listed) if each.manifest not in damaged), None)
        if chosen is None:
            raise DamagedError(
                f"no checkpoint of {journal.store.url} can be restored: "
                f"{damaged[listed[-1].manifest]}; repair its objects, or use a new URL"
            )
        try:
            return fetch(entry, chosen)
        except (NotFoundError, DamagedError) as error:
            before, entry = entry, journal.after(entry) or entry
            # Pruned under a reader is not damaged.
            read = {chosen.id, *chosen.needs} & before.ids()
            if read <= entry.ids():
                damaged[chosen.manifest] = str(error)
                on_damage(f"checkpoint {chosen.name} ({chosen.id}) is damaged: {error}")
    return None


def fetch_files(transfer: Transfer, files: Sequence[FileRecord], directory: Path) -> None:
    """Fill a new directory. Links come after the files, so nothing is written through one."""
    directory.mkdir(parents=True, exist_ok=True)
    transfer.download(
        [Download(file.key, directory / file.path, file.content) for file in files if file.content]
    )
    for file in files:
        if file.kind == "dir":
            (directory / file.path).mkdir(parents=True, exist_ok=True)
        elif file.target is not None:
            path = directory / file.path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(file.target)
    set_attributes(files, directory)


def set_attributes(files: Sequence[FileRecord], directory: Path, *, share: bool = False) -> None:
    """Frameworks rotate and resume by mtime. `share` lets any user change what is restored."""
    for file in sorted(files, key=lambda file: file.path, reverse=True):
        path = f"{directory}/{file.path}"
        os.utime(path, ns=(file.mtime_ns, file.mtime_ns), follow_symlinks=False)
        if file.kind != "link":
            extra = 0 if not share else 0o777 if file.kind == "dir" else 0o666
            os.chmod(path, file.mode | extra)


def verify_files(transfer: Transfer, files: Sequence[FileRecord]) -> None:
    transfer.download([Download(file.key, None, file.content) for file in files if file.content])
