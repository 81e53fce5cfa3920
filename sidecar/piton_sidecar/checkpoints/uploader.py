"""Bringing one checkpoint to the bucket, short of the commit."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from piton.errors import ChangedError, DamagedError, NotFoundError, PitonError
from piton.run import Checkpoint, FileRecord, Writer, load_files
from piton.run.manifest import overlay, store_manifest
from piton.run.names import escape, unescape
from piton_sidecar.checkpoints.draft import (
    Draft,
    Earlier,
    Source,
    pointer_records,
    records_of,
    sources_of,
)
from piton_sidecar.checkpoints.observer import View
from piton_sidecar.checkpoints.pins import Pins
from piton_sidecar.checkpoints.saves import Save, differs, mtimes
from piton_sidecar.checkpoints.station import Station
from piton_sidecar.disk.tree import Tree
from piton_sidecar.layouts.model import Unit

EARLY_BYTES = 1 << 20
"""Less than this is not worth sending ahead of the commit."""
MAX_METRICS = 1024


class NotYetError(PitonError):
    """Another node's share is missing."""


@dataclass(frozen=True)
class Uploaded:
    checkpoint: Checkpoint
    unit: Unit
    """As it was finally judged."""
    shared: bool = False
    """Other nodes sent files for it."""


class Uploader:
    """For a checkpoint that is all on this disk."""

    def __init__(self, station: Station, writer: Writer) -> None:
        self._station, self._writer = station, writer
        self._observer, self._status = station.observer, station.status
        self._earlier = Earlier()
        self._draft: Draft | None = None
        self._listed: set[str] = set()
        self._not_early: tuple[str, int] | None = None
        self.overwritten = False
        """The trainer has overwritten a file in flight, so uploads go from a local copy."""

    def is_ready(self, save: Save, view: View) -> bool:
        return not save.unit.problems

    def expects_more(self) -> bool:
        """Whether a checkpoint may soon be complete with no change on this disk."""
        return False

    def retry_in(self) -> float:
        """Seconds until `is_ready` may change with no change on this disk."""
        return math.inf

    def pin(self, entries: Tree) -> Pins:
        return self._station.pin(entries, copy=self.overwritten)

    def upload(self, save: Save, view: View, pins: Pins) -> Uploaded:
        sources = sources_of(pins, save.entries, save.unit.pointers)
        draft = self._draft_for(save, {path: each.version for path, each in sources.items()})
        self._send(draft, pins, sources)
        return self._list(draft, save.unit, save.entries)

    def upload_early(self, save: Save) -> bool:
        """Send the files that are already whole, so that little is left when the marker comes."""
        if self.overwritten or self._not_early == save.identity:
            return False
        held = self._observer.ledger.units.get(save.name)
        old = held.entries if held else {}
        versions = {path: entry.version for path, entry in save.entries.items()}
        draft = self._draft
        if draft and draft.name == save.name and not draft.fits(versions):
            if draft.id not in self._writer.entry.ids():
                self._not_early = save.identity  # Its files are closed before they are done.
                return False
            draft = None
        sent = draft.sent if draft and draft.name == save.name else {}
        whole = {
            path: entry
            for path, entry in save.entries.items()
            if entry.kind == "file"
            and path not in sent
            and (path not in old or differs(entry, old[path]))
            and self._observer.evidence.flaw(path) is None
        }
        if sum(entry.size for entry in whole.values()) < EARLY_BYTES:
            return False
        try:
            with self.pin(whole) as pins:
                self._send(self._draft_for(save, versions), pins, sources_of(pins, whole))
        except ChangedError:
            self._not_early = save.identity
        return True

    def drop_draft(self) -> None:
        if self._draft and self._draft.id not in self._listed:
            self._writer.discard(self._draft.id)
        self._draft = None

    def end_commit(self) -> None:
        """What was uploaded for a commit that did not come about becomes garbage."""
        for owner_id in self._listed:
            if not (self._draft and self._draft.id == owner_id):
                self._writer.discard(owner_id)
        self._listed.clear()

    def _draft_for(self, save: Save, versions: Mapping[str, object]) -> Draft:
        draft = self._draft
        if not (
            draft
            and draft.name == save.name
            and draft.fits(versions)
            and self._writer.may_add_to(draft.id)
            and (save.change == "grown" or draft.id not in self._writer.entry.ids())
        ):
            if draft and draft.name == save.name:
                self._earlier.learn(draft.name, draft.sent)
            self.drop_draft()
            draft = self._draft = Draft("checkpoints", self._writer.new_id(save.name), save.name)
        return draft

    def _send(self, draft: Draft, pins: Pins, sources: Mapping[str, Source]) -> None:
        store, newest = self._writer.store, self._writer.entry.newest
        if newest and not self._earlier:
            with suppress(NotFoundError, DamagedError):
                files = {f.path: stored for f in load_files(store, newest) if (stored := f.stored)}
                self._earlier.learn(unescape(newest.name), files)
        transfer, previous = self._station.transfer, self._earlier.of(draft)
        self._observer.meanwhile(lambda: draft.send(transfer, pins, sources, previous))

    def _list(
        self, draft: Draft, unit: Unit, entries: Tree, shares: Sequence[FileRecord] = ()
    ) -> Uploaded:
        root = self._observer.settings.path
        own = records_of(self._station.storable(entries), draft.sent)
        pointers = pointer_records(unit.pointers, draft.sent, root, mtimes(entries))
        records = overlay(shares, [*own, *pointers])
        manifest = store_manifest(self._writer.store, draft.id, records, unit.shape)
        self._earlier.learn(draft.name, draft.sent)
        self._listed.add(draft.id)
        size = sum(file.size for file in records)
        shared = any(file.kind != "dir" for file in shares)
        return Uploaded(describe_unit(unit, draft.id, manifest, size), unit, shared)


def describe_unit(unit: Unit, owner_id: str, manifest: str, size: int) -> Checkpoint:
    finite = [(name, value) for name, value in unit.metrics.items() if math.isfinite(value)]
    return Checkpoint(
        id=owner_id,
        name=escape(unit.name),
        manifest=manifest,
        bytes=size,
        time=datetime.now(UTC),
        step=unit.step if unit.step is not None and 0 <= unit.step < 2**63 else None,
        metrics={escape(name[:256]): value for name, value in finite[:MAX_METRICS]},
    )
