"""Filling the folder of one id."""

import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from piton.errors import ChangedError
from piton.run import FileRecord
from piton.run.garbage import note_uploads
from piton.run.names import key_for, link_stays_inside
from piton.transfer import Stored, Transfer, Upload
from piton_sidecar.checkpoints.pins import Pins
from piton_sidecar.disk.tree import FileStat
from piton_sidecar.layouts.model import Pointer


@dataclass(frozen=True)
class Source:
    file: Path
    version: object


def sources_of(
    pins: Pins, entries: Mapping[str, FileStat], pointers: Mapping[str, Pointer] | None = None
) -> dict[str, Source]:
    found = {
        p: Source(file, entries[p].version) for p, file in pins.sources.items() if p in entries
    }
    for path, pointer in (pointers or {}).items():
        if pointer.target is None:
            found[path] = Source(pins.add(pointer.content), pointer.content)
    return found


class Draft:
    """No key may get two contents, since a put that timed out can still land."""

    def __init__(self, area: Literal["checkpoints", "files"], owner_id: str, name: str) -> None:
        self.id = owner_id
        self.name = name
        self.sent: dict[str, Stored] = {}
        self._area = area
        self._tried: dict[str, object] = {}

    def fits(self, versions: Mapping[str, object]) -> bool:
        """Whether all that was ever sent here belongs to these files."""
        return all(versions.get(path) == version for path, version in self._tried.items())

    def send(
        self,
        transfer: Transfer,
        pins: Pins,
        sources: Mapping[str, Source],
        previous: Callable[[str], Stored | None],
    ) -> None:
        todo = {path: source for path, source in sources.items() if path not in self.sent}
        self._tried |= {path: source.version for path, source in todo.items()}
        uploads = [
            Upload(f"{self._area}/{self.id}/{key_for(path)}", source.file, previous(path))
            for path, source in todo.items()
        ]
        try:
            note_uploads(transfer.store, self.id, uploads)
            contents = transfer.upload(uploads)
            pins.verify()
        except (ChangedError, FileNotFoundError) as error:
            self._tried |= dict.fromkeys(todo, object())
            raise ChangedError(str(error)) from error
        for path, upload, content in zip(todo, uploads, contents, strict=True):
            self.sent[path] = Stored(upload.key, content)


class Earlier:
    """The same file in an earlier checkpoint, from which unchanged parts can be copied."""

    def __init__(self) -> None:
        self._by_role: dict[str, Stored] = {}

    def __bool__(self) -> bool:
        return bool(self._by_role)

    def learn(self, name: str, files: Mapping[str, Stored]) -> None:
        if files:
            self._by_role = {path.removeprefix(name): each for path, each in files.items()}

    def of(self, draft: Draft) -> Callable[[str], Stored | None]:
        return lambda path: self._by_role.get(path.removeprefix(draft.name))


def inner_target(path: str, target: str, root: str) -> str | None:
    target = posixpath.normpath(target)
    if PurePosixPath(target).is_relative_to(root):
        target = posixpath.relpath(target, posixpath.join(root, posixpath.dirname(path)))
    return target if link_stays_inside(path, target) else None


def records_of(
    entries: Mapping[str, FileStat], sent: Mapping[str, Stored], *, node: int = 0
) -> list[FileRecord]:
    return [_record(path, entry, sent, node=node) for path, entry in entries.items()]


def pointer_records(
    pointers: Mapping[str, Pointer], sent: Mapping[str, Stored], root: str, times: Iterable[int]
) -> list[FileRecord]:
    mtime_ns, records = max(times), []
    for path, pointer in pointers.items():
        if pointer.target is None:
            records.append(_record(path, FileStat("file", 0, mtime_ns), sent, pointer=True))
        elif target := inner_target(path, pointer.target, root):
            entry = FileStat("link", 0, mtime_ns, 0o777, target=target)
            records.append(_record(path, entry, sent, pointer=True))
    return records


def _record(
    path: str, entry: FileStat, sent: Mapping[str, Stored], *, node: int = 0, pointer: bool = False
) -> FileRecord:
    stored = sent[path] if entry.kind == "file" else None
    key, content = (stored.key, stored.content) if stored else ("", None)
    return FileRecord(
        path, entry.kind, entry.mode, entry.mtime_ns, key, content, entry.target, pointer, node
    )
