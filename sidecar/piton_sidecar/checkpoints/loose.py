"""Storing the files outside any checkpoint: a final model, a config, a run id."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from piton.errors import ChangedError, DamagedError, NotFoundError
from piton.run import FileRecord, LooseFiles, Writer, load_files
from piton.run.manifest import overlay, store_manifest
from piton.run.names import key_for
from piton_sidecar.checkpoints.draft import Draft, records_of, sources_of
from piton_sidecar.checkpoints.observer import Observer, View
from piton_sidecar.checkpoints.saves import differs
from piton_sidecar.checkpoints.station import Station
from piton_sidecar.disk.tree import Tree
from piton_sidecar.formats.checks import is_unreadable
from piton_sidecar.layouts.model import Survey

SMALL_BYTES = 16 << 20


@dataclass(frozen=True)
class Staged:
    """Uploaded, and not yet named by the journal."""

    files: LooseFiles
    records: list[FileRecord]
    entries: Tree


def unstored(observer: Observer, view: View) -> Tree:
    known = observer.ledger.loose
    return {
        path: entry
        for path in view.survey.loose
        if (entry := view.tree[path]) and (path not in known or differs(entry, known[path]))
    }


def storable_now(observer: Observer, view: View) -> Tree:
    """Unstored and whole. After a clean exit, `.json` that does not parse counts as JSON lines."""
    lenient = view.context.trainer in ("succeeded", "unwatched")
    return {
        path: entry
        for path, entry in unstored(observer, view).items()
        if entry.kind != "file"
        or (flaw := observer.evidence.flaw(path)) is None
        or (lenient and path.endswith(".json") and not is_unreadable(flaw))
    }


def claimed(survey: Survey) -> set[str]:
    return {path for unit in survey.units for path in unit.paths} | survey.pointers


class Loose:
    """A file stays in the manifest when it leaves the disk: the bucket follows no delete."""

    def __init__(self, station: Station, writer: Writer) -> None:
        self._station, self._writer = station, writer
        self._records: list[FileRecord] | None = None
        self.overwritten = False

    def records(self) -> list[FileRecord]:
        if self._records is None:
            records = []
            with suppress(NotFoundError, DamagedError):  # The restore has reported it.
                files = self._writer.entry.files
                records = load_files(self._writer.store, files) if files else []
            self._records = records
        return self._records

    def stage_small(self, view: View) -> Staged | None:
        """A config or a run id goes in the checkpoint's own entry, so no kill can part them."""
        entries = storable_now(self._station.observer, view)
        small: Tree = {}
        room = SMALL_BYTES
        for path, entry in sorted(entries.items(), key=lambda item: item[1].size):
            if (room := room - entry.size - 4096) >= 0:
                small[path] = entry
        with suppress(ChangedError):
            if small or self._misfiled(view):
                return self.stage(view, small)
        return None

    def stage(
        self,
        view: View,
        entries: Tree,
        *,
        owner_id: str | None = None,
        shares: Sequence[FileRecord] = (),
    ) -> Staged:
        writer, station = self._writer, self._station
        draft = Draft("files", owner_id or writer.new_id("files"), "")
        small = sum(entry.size for entry in entries.values()) <= SMALL_BYTES
        try:
            with station.pin(entries, copy=small or self.overwritten) as pins:
                sources, old = sources_of(pins, entries), {f.path: f.stored for f in self.records()}
                station.observer.meanwhile(
                    lambda: draft.send(station.transfer, pins, sources, old.get)
                )
                after = pins.release()
            own = records_of(station.storable(entries), draft.sent)
            taken = claimed(view.survey)
            kept = [file for file in self.records() if file.path not in taken]
            return self._listed(draft.id, overlay(overlay(kept, shares), own), after)
        except BaseException:
            writer.discard(draft.id)
            raise

    def gather(self) -> Staged | None:
        """Copy all into one folder, inside the store, so that a final model is in one place."""
        records = self.records()
        if len(_ids(records)) < 2:
            return None
        owner_id = self._writer.new_id("files")
        moved = [
            replace(file, key=f"files/{owner_id}/{key_for(file.path)}") if file.key else file
            for file in records
        ]
        pairs = [
            (old.stored, new.key) for old, new in zip(records, moved, strict=True) if old.stored
        ]
        try:
            self._station.transfer.copy(self._writer.store, pairs)
            return self._listed(owner_id, moved, {})
        except (NotFoundError, DamagedError) as error:  # No retry brings it back.
            self._writer.discard(owner_id)
            message = f"a file outside the checkpoints is damaged: {error}"
            self._station.status.warn("FilesDamaged", message)
            return None
        except BaseException:
            self._writer.discard(owner_id)
            raise

    def committed(self, staged: Staged) -> None:
        self._records = staged.records
        self._station.observer.ledger.loose |= staged.entries

    def _misfiled(self, view: View) -> bool:
        """Whether a stored file has turned out to be a checkpoint's."""
        return not claimed(view.survey).isdisjoint(file.path for file in self.records())

    def _listed(self, owner_id: str, records: list[FileRecord], entries: Tree) -> Staged:
        manifest = store_manifest(self._writer.store, owner_id, records)
        ids = tuple(sorted({owner_id} | _ids(records)))
        return Staged(LooseFiles(manifest=manifest, ids=ids), records, entries)


def _ids(records: Iterable[FileRecord]) -> set[str]:
    return {file.key.split("/")[1] for file in records if file.key}
