"""A real directory as evidence. Each version of a file is looked into once."""

import csv
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from piton.errors import DamagedError
from piton_sidecar.disk.birth import birth_ns
from piton_sidecar.disk.tree import FileStat, describe
from piton_sidecar.disk.writers import is_open_for_writing
from piton_sidecar.formats import checks
from piton_sidecar.layouts import names
from piton_sidecar.layouts.model import Contents, Past, T, Version

OPEN = "is open for writing"
CHANGING = "is changing"

_MAX_DELETED = 1024
_RESTLESS_AFTER = 3


@dataclass(slots=True)
class _Sighting:
    """One version of a file."""

    entry: FileStat
    since: float
    contents: Contents | None = None
    parsed: dict[Callable[[bytes], Any], Any] = field(default_factory=dict)


@dataclass(slots=True)
class _Record:
    """One path, across its versions."""

    appeared_ns: int
    born_ns: int
    first: Version | None = None
    replaced: deque[Version] | None = None
    saves_at_last_change: int = 0
    changes_between_saves: int = 0


class DiskEvidence:
    """Entries of other nodes, whose `node` is not 0, count as whole and cannot be read."""

    def __init__(self, root: Path, *, clock: Callable[[], float] = time.monotonic) -> None:
        self._root = root
        self._clock = clock
        self._tree: Mapping[str, FileStat] = {}
        self._sightings: dict[str, _Sighting] = {}
        self._records: dict[str, _Record] = {}
        self._running_seconds = 0.0
        self._running_at: float | None = None
        self._state_changes = 0

    @property
    def tree(self) -> Mapping[str, FileStat]:
        return self._tree

    def update(self, tree: Mapping[str, FileStat], trainer_running: bool) -> None:
        """Time counts as quiet only between two updates at which the trainer was running."""
        now = self._clock()
        if trainer_running and self._running_at is not None:
            self._running_seconds += now - self._running_at
        self._running_at = now if trainer_running else None
        if tree is self._tree:
            return
        self._tree = tree
        for path in self._sightings.keys() - tree.keys():
            self._retire(path, None)
        for path, entry in tree.items():
            seen = self._sightings.get(path)
            if seen is None or (seen.entry is not entry and seen.entry.version != entry.version):
                self._sight(path, entry)
        if len(self._records) > len(tree) + _MAX_DELETED:
            deleted = [path for path in self._records if path not in tree]
            for path in deleted[: -_MAX_DELETED // 2]:
                del self._records[path]

    def parse(self, path: str, parser: Callable[[bytes], T]) -> T | None:
        seen = self._sightings.get(path)
        if not seen or seen.entry.kind != "file" or seen.entry.node:
            return None
        if parser not in seen.parsed and seen.entry.size <= checks.MAX_JSON:
            try:
                with checks.open_regular(self._root / path) as file:
                    seen.parsed[parser] = parser(file.read(seen.entry.size))
            except (ValueError, RecursionError, csv.Error, DamagedError):
                seen.parsed[parser] = None
            except OSError:
                return None
        return cast(T | None, seen.parsed.get(parser))

    def contents(self, path: str) -> Contents:
        seen = self._sightings.get(path)
        if not seen or seen.entry.kind != "file" or seen.entry.node:
            return Contents()
        if seen.contents is not None:
            return seen.contents
        file = f"{self._root}/{path}"
        if is_open_for_writing(file):
            return Contents(OPEN)
        contents = checks.examine(file)
        with suppress(OSError):  # Then it could not be examined either.
            now = describe(file)
            if now is None or now.version != seen.entry.version:
                return Contents(CHANGING)
        if not checks.is_unreadable(contents.flaw):
            seen.contents = contents
        return contents

    def flaw(self, path: str) -> str | None:
        return self.contents(path).flaw

    def quiet_seconds(self, path: str) -> float:
        seen = self._sightings.get(path)
        return self._running_seconds - seen.since if seen else 0.0

    def past(self, path: str) -> Past:
        record = self._records.get(path)
        if record is None:
            return Past()
        restless = record.changes_between_saves >= _RESTLESS_AFTER
        return Past(
            record.appeared_ns, record.born_ns, record.first, record.replaced or (), restless
        )

    def _sight(self, path: str, entry: FileStat) -> None:
        if path in self._sightings:
            self._retire(path, entry)
        self._sightings[path] = _Sighting(entry, self._running_seconds)
        if path not in self._records:
            born = None if entry.node else birth_ns(f"{self._root}/{path}")
            self._records[path] = _Record(
                entry.mtime_ns, min(entry.mtime_ns, born or entry.mtime_ns)
            )
        self._state_changes += names.is_state(path, entry)

    def _retire(self, path: str, successor: FileStat | None) -> None:
        quiet = self.quiet_seconds(path)
        seen = self._sightings.pop(path)
        entry, contents, record = seen.entry, seen.contents, self._records[path]
        if contents is None or contents.flaw or not entry.size:
            return
        if names.is_text(path) and record.changes_between_saves < _RESTLESS_AFTER:
            between = 0 < self._state_changes == record.saves_at_last_change
            record.changes_between_saves = record.changes_between_saves + 1 if between else 0
            record.saves_at_last_change = self._state_changes
        if successor and successor.mtime_ns == entry.mtime_ns:
            return
        # A file of an unknown format that grows may be one save, appended in pieces.
        grew = successor and successor.inode == entry.inode and successor.size > entry.size
        if grew and not contents.checked:
            return
        record.replaced = record.replaced or deque(maxlen=4)
        record.replaced.append(Version(entry.mtime_ns, entry.size, quiet))
        record.first = record.first or record.replaced[0]
