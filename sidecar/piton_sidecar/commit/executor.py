"""Carries out a CommitPlan: pins the files, sends them, and writes the manifests."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from piton.errors import ChangedError
from piton.run import Checkpoint, FileRecord, Writer
from piton.run.catalog import Layer, next_layers
from piton.run.manifest import overlay
from piton.transfer import Stored, Transfer
from piton_sidecar.commit.directory import WatchedDirectory
from piton_sidecar.commit.folder import UploadFolder, counterpart
from piton_sidecar.commit.pins import Pins
from piton_sidecar.commit.plan import WITH_A_SAVE, CommitPlan, Records, record_of
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts import names
from piton_sidecar.layouts.saves import Save

_NAMED_MISSING = 100
_SMALL_BYTES = 1 << 20


class Shares(Protocol):
    """The other nodes' part in one commit."""

    def order(self, owner_id: str) -> None:
        """Have them send. Raises NotYetError if the nodes' files are no complete save."""

    def receive(self) -> tuple[list[FileRecord], list[FileRecord]]:
        """Their files of the save, and their side files."""


@dataclass(frozen=True)
class Uploaded:
    """A snapshot that is in the bucket, and that no journal entry names yet."""

    id: str
    manifest: str
    size: int
    missing: list[str]
    indexed: list[tuple[FileStat, FileRecord]]


class CommitExecutor:
    def __init__(self, directory: WatchedDirectory, transfer: Transfer, writer: Writer) -> None:
        self._directory, self._transfer, self._writer = directory, transfer, writer
        self._folder: UploadFolder | None = None
        self._folder_save: Save | None = None
        self.copies_first = False
        """The trainer has overwritten a file in flight, so uploads go from a local copy."""

    def upload(
        self,
        plan: CommitPlan,
        save: Save | None,
        base: Checkpoint | None,
        *,
        shares: Shares | None = None,
        revises: bool = False,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> Uploaded:
        """`base` keeps its id if it has the save's files already."""
        side = UploadFolder("files", "")
        try:
            with Pins(self._directory.root, self._directory.work_dir) as pins:
                versions = self._pin_own(plan, pins)
                own = self._folder_for(plan, save, versions, fresh=shares is not None)
                side_versions = self._pin_side(plan, pins)
                if shares and own:
                    shares.order(own.id)
                linked = {stat.version: path for path, stat in plan.send_own.items()}
                apart = {p: v for p, v in side_versions.items() if v not in linked}
                side.id = self._writer.new_id("files") if apart else ""

                def send() -> None:
                    if own:
                        own.send(self._transfer, pins, versions, self._previous(plan))
                    side.send(self._transfer, pins, apart, self._previous(plan))

                self._directory.meanwhile(send, interrupted)
                stats = pins.release()
            twins = {
                p: own.sent[linked[v]] for p, v in side_versions.items() if own and v in linked
            }
            sent = (own.sent if own else {}) | side.sent | twins
            uploaded = self._record(plan, save, base, own, side, sent, stats, shares, revises)
        except BaseException as error:
            self.copies_first |= isinstance(error, ChangedError)
            if side.id:
                self._writer.discard(side.id)
            if shares:
                self.drop_folder(always=True)
            raise
        return uploaded

    def committed(self, uploaded: Uploaded) -> None:
        for stat, record in uploaded.indexed:
            self._directory.index.add(stat, record)
        if self._folder and self._folder.id == uploaded.id:
            self._folder.has_unrecorded = False

    def drop_folder(self, *, always: bool = False) -> None:
        """What was uploaded for a commit that did not come about becomes garbage."""
        if self._folder and (always or self._folder.has_unrecorded):
            self._writer.discard(self._folder.id)
        self._folder = self._folder_save = None

    def _pin_own(self, plan: CommitPlan, pins: Pins) -> dict[str, object]:
        snapshot, on_disk = plan.snapshot, self._directory.timeline.tracker.directory
        if plan.keeps_own or not snapshot.candidate:
            return {}
        # The name that the trainer resumes from gets the object, and its hard links share it.
        files = dict(sorted(plan.send_own.items(), key=lambda item: item[0] != snapshot.path))
        versions: dict[str, object] = {path: stat.version for path, stat in files.items()}
        for path in (snapshot.live | snapshot.databases) & files.keys():
            if self._copy_changing(plan, pins, path):
                del files[path]
        files = {p: s for p, s in files.items() if p not in plan.stored_own or on_disk.has(p, s)}
        small = [p for p, stat in files.items() if stat.size <= _SMALL_BYTES and p in plan.base.own]
        pins.pin(files, files if self.copies_first else small)
        for path, pointer in snapshot.candidate.pointers.items():
            if pointer.target is None:
                pins.add(path, pointer.content)
                versions[path] = path, pointer.content
        return versions

    def _pin_side(self, plan: CommitPlan, pins: Pins) -> dict[str, object]:
        """One that changes meanwhile is left for the next commit, and does not spoil this one."""
        snapshot, versions = plan.snapshot, dict[str, object]()
        small = sum(stat.size for stat in plan.send_side.values()) <= WITH_A_SAVE.size
        linked = {stat.version for stat in plan.send_own.values()}
        for path, stat in plan.send_side.items():
            if path not in snapshot.live and path not in snapshot.databases:
                with suppress(ChangedError):
                    copied = (small and path in plan.before) or self.copies_first
                    if stat.version not in linked:
                        pins.pin(
                            {path: stat}, [path] if copied or path in snapshot.restless else ()
                        )
                    versions[path] = stat.version
                    continue
            if self._copy_changing(plan, pins, path):
                versions[path] = path, stat.version
            else:
                plan.leave(path)
        return versions

    @staticmethod
    def _copy_changing(plan: CommitPlan, pins: Pins, path: str) -> bool:
        if path in plan.snapshot.databases:
            return pins.copy_database(path)
        changing = path in plan.snapshot.restless or path in plan.snapshot.live
        return changing and pins.copy_as_it_is(path)

    def _folder_for(
        self, plan: CommitPlan, save: Save | None, versions: dict[str, object], *, fresh: bool
    ) -> UploadFolder | None:
        candidate, folder = plan.snapshot.candidate, self._folder
        if plan.keeps_own and not fresh:
            return None
        alive = folder and (folder.has_unrecorded or self._writer.lists(folder.id))
        if fresh or not (folder and alive and self._folder_save is save and folder.fits(versions)):
            self.drop_folder()
            name = candidate.name if candidate and not plan.keeps_own else "files"
            folder = UploadFolder("checkpoints", self._writer.new_id(name))
        self._folder, self._folder_save = folder, save
        return folder

    def _previous(self, plan: CommitPlan) -> Callable[[str], Stored | None]:
        """The object from which a file's unchanged parts can be copied inside the store."""
        alike = {counterpart(path): file for path, file in plan.base.own.items() if file.content}

        def previous(path: str) -> Stored | None:
            same = plan.stored_own.get(path) or plan.before.get(path) or plan.base.own.get(path)
            file = same or alike.get(counterpart(path))
            return file.stored if file else None

        return previous

    def _record(
        self,
        plan: CommitPlan,
        save: Save | None,
        base: Checkpoint | None,
        own: UploadFolder | None,
        side: UploadFolder,
        sent: dict[str, Stored],
        stats: Tree,
        shares: Shares | None,
        revises: bool,
    ) -> Uploaded:
        writer, snapshot = self._writer, plan.snapshot
        shared_own, shared_side = shares.receive() if shares else ([], [])
        local = {**plan.send_side, **plan.send_own, **stats}
        records = {path: record_of(path, local[path], sent[path]) for path in local.keys() & sent}
        newest = max((stat.mtime_ns for stat in plan.send_own.values()), default=0)
        made = {
            path: replace(record_of(path, FileStat("file", 0, newest), sent[path]), pointer=True)
            for path in sent.keys() - local.keys()
        }
        own_files = plan.own | {path: records[path] for path in plan.send_own} | made
        side_files = plan.side | {path: records[path] for path in plan.send_side if path in records}
        if shared_own:
            own_files = _by_path(overlay(shared_own, own_files.values()))
        side_files |= _by_path(shared_side)
        keeps_id = base is not None and plan.keeps_own
        owner_id = base.id if base and keeps_id else own.id if own else writer.new_id("files")
        # Only an id of this writer's that is still open may get more objects.
        is_open = self._folder is not None and self._folder.id == owner_id
        home = owner_id if is_open or not keeps_id else ""
        layers = next_layers(plan.base.layers, plan.before, side_files)
        if not home or (layers and not layers[-1].key):
            side.id = side.id or writer.new_id("files")
        sequence = writer.entry.sequence
        keys = [each.key or writer.catalog.write(side.id, each, sequence).key for each in layers]
        top = Layer(
            own_files,
            layers=tuple(keys),
            shape=self._directory.timeline.shape(save),
            deleted=plan.deleted() if revises else (),
            missing=tuple(sorted(plan.missing)[:_NAMED_MISSING]),
        )
        manifest = writer.catalog.write(home or side.id, top, sequence).key
        indexed = [
            (local[path], record)
            for path, record in records.items()
            if path in stats or path in snapshot.databases or _is_whole_text(record, local[path])
        ]
        size = _size(own_files) or _size(side_files)
        return Uploaded(owner_id, manifest, size, plan.missing, indexed)


def _by_path(files: list[FileRecord]) -> Records:
    return {file.path: file for file in files}


def _size(files: Records) -> int:
    return sum({file.key: file.size for file in files.values()}.values())


def _is_whole_text(record: FileRecord, stat: FileStat) -> bool:
    """A file that is mapped into memory changes without a sign, so it is never taken as stored."""
    return record.size == stat.size and not names.is_state(record.path, stat)
