"""The reader's side: fetch one complete checkpoint, or say why there is none yet."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from piton.coach_protocol import local_pointers, pointers
from piton.coach_protocol.monitor import WriterMonitor
from piton.coach_protocol.records import (
    FINISHED,
    OWN_PREFIX,
    READY,
    WriterRecord,
    find,
    read,
    read_record,
)
from piton.errors import ChangedError, DamagedError, NotFoundError
from piton.run.names import stays_inside
from piton.staging import move_into_place
from piton.store import ObjectInfo, Store
from piton.transfer import Content, Download, Transfer

Outcome = Literal["loaded", "empty", "busy", "torn"]


@dataclass(frozen=True)
class _PrefixState:
    """What the prefix held at one time."""

    pointers: dict[str, bytes]
    name: str | None
    objects: tuple[ObjectInfo, ...]


def read_state(store: Store, directory: Path) -> _PrefixState:
    found = {
        key: data
        for key in pointers.NAMES
        if (data := read(store, key, pointers.MAX_BYTES)) is not None
    }
    name = pointers.resolve(found, str(directory), store.url)
    listing = store.list(name) if name else ()
    objects = (o for o in listing if pointers.belongs(o.key, name or "") and o.key[-1] != "/")
    return _PrefixState(found, name, tuple(objects))


class CheckpointLoader:
    def __init__(self, store: Store, lease: float) -> None:
        self._store = store
        self._verified: dict[Path, tuple[object, ...]] = {}
        self.monitor = WriterMonitor(store, lease)
        self.loaded: str | None = None

    def fetch(self, directory: Path) -> Outcome:
        """One attempt, which never waits."""
        # Markers are written after the checkpoint that they announce, so they are read before it.
        markers = {marker: bool(find(self._store, marker)) for marker in (FINISHED, READY)}
        outcome = "busy" if self.monitor.lock() == "held" else self._fetch(directory)
        if outcome in ("loaded", "empty"):
            directory.mkdir(parents=True, exist_ok=True)
            for marker, present in markers.items():
                local_pointers.mirror_marker(directory / marker, present)
        return outcome

    def _fetch(self, directory: Path) -> Outcome:
        state, record = read_state(self._store, directory), read_record(self._store)
        # A save that overlapped the first look still has the lock, or has changed the second.
        if self.monitor.lock() == "held" or read_state(self._store, directory) != state:
            return "busy"
        if state.name is None:
            return "empty"
        if record and any(pointers.belongs(key, state.name) for key in record.torn):
            return "torn"
        if not state.objects:
            raise NotFoundError(
                f"the pointer at {self._store.url} names the checkpoint {state.name!r}, "
                "but no object belongs to it; upload its files, or correct the pointer"
            )
        try:
            self._download(state.objects, record, directory)
        except (ChangedError, DamagedError, NotFoundError):
            if read_state(self._store, directory) != state:
                return "busy"
            raise
        local_pointers.point_to(directory, state.name, state.pointers)
        self.loaded = state.name
        return "loaded"

    def _download(
        self, objects: tuple[ObjectInfo, ...], record: WriterRecord | None, directory: Path
    ) -> None:
        transfer, missing = Transfer(self._store), []
        for info in objects:
            if not stays_inside(info.key):
                raise DamagedError(
                    f"{info.key!r} at {self._store.url} is not a path below a folder; "
                    "rename or delete it"
                )
            path, content = directory / info.key, _digest(record, info)
            if not self._is_current(transfer, path, info, content):
                missing.append((info, content))
        if missing:
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=OWN_PREFIX, dir=directory) as staging:
                transfer.download([Download(i.key, Path(staging, i.key), c, i) for i, c in missing])
                for info, _ in missing:
                    move_into_place(Path(staging, info.key), directory / info.key)
        self._verified = {directory / o.key: _version(directory / o.key, o) for o in objects}

    def _is_current(
        self, transfer: Transfer, path: Path, info: ObjectInfo, content: Content | None
    ) -> bool:
        if not path.is_file():
            return False
        if self._verified.get(path) == _version(path, info):
            return True
        return content is not None and transfer.matches(path, content)


def _digest(record: WriterRecord | None, info: ObjectInfo) -> Content | None:
    written = record.files.get(info.key) if record else None
    return written.content if written and written.etag == info.etag else None


def _version(path: Path, info: ObjectInfo) -> tuple[object, ...]:
    status = path.stat()
    return info.etag, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
