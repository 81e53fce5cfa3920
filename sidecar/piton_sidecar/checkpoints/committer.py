"""Deciding what to store next, and committing it."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from piton.errors import ChangedError, StoreError
from piton.run import Checkpoint, LooseFiles, Writer
from piton.run.retention import blind_spot
from piton_sidecar.checkpoints.ledger import Held
from piton_sidecar.checkpoints.lineage import Lineage
from piton_sidecar.checkpoints.loose import Loose, Staged, storable_now
from piton_sidecar.checkpoints.observer import View
from piton_sidecar.checkpoints.progress import Progress
from piton_sidecar.checkpoints.saves import Save, entries_of, mtimes
from piton_sidecar.checkpoints.station import Station
from piton_sidecar.checkpoints.uploader import NotYetError, Uploaded, Uploader
from piton_sidecar.disk.tree import Tree
from piton_sidecar.runtime.control import Control
from piton_sidecar.runtime.status import summary

log = logging.getLogger("piton")

LOOSE_PAUSE = 5.0
"""Seconds between commits of files outside checkpoints, which may be rewritten at every step."""
LOST_RACES_TO_REPORT = 3


class Committer:
    def __init__(
        self, control: Control, station: Station, writer: Writer, uploader: Uploader | None = None
    ) -> None:
        self._control, self._writer = control, writer
        self._observer, self._status = station.observer, station.status
        self._keep = station.observer.settings.keep
        self._lineage = Lineage(station, writer)
        self.uploader = uploader or Uploader(station, writer)
        self.loose = Loose(station, writer)
        self.progress = Progress(station.observer, station.status)
        self.on_commit: Callable[[], None] = lambda: None
        self.busy = False
        """Something is on its way to the bucket, be it only ahead of its marker."""
        self._idle: tuple[View, float] | None = None
        self._loose_due = 0.0
        self._lost_races = 0

    def advance(self, *, urgent: bool = False, backfill: bool = True) -> bool:
        """Do the most pressing piece of work. False when there is none."""
        view = self._observer.look()
        if not urgent and self._idle and self._idle[0] is view and time.monotonic() < self._idle[1]:
            return False
        self.busy = True
        try:
            worked = (
                self._store_newest(view)
                or self._store_loose(view, urgent)
                or (not urgent and self._upload_early(view))
                or (backfill and self._store_older(view))
            )
        except NotYetError:
            return True
        except ChangedError as error:
            self._lose_race(error)
            return True
        finally:
            self.busy = False
        if not worked:
            now = time.monotonic()
            loose_in = self._loose_due - now if self._loose_due > now else math.inf
            self._idle = view, now + min(loose_in, self.uploader.retry_in())
        return worked

    def drain(self, *, backfill: bool, until: float = math.inf) -> None:
        """Store all that is complete now."""
        while time.monotonic() < until and self._control.retry(
            "store", lambda: self.advance(urgent=True, backfill=backfill)
        ):
            pass

    def expects_more(self) -> bool:
        """Whether something on disk is not stored, and may yet be with no help from the trainer."""
        saves = self._idle[0].saves if self._idle else []
        undecided = any(save.unit.recheck_in is not None and not save.older for save in saves)
        return undecided or self.uploader.expects_more() or bool(self.progress.unreadable)

    def look_again(self) -> None:
        """Something has changed that is not on this disk."""
        self._idle = None

    def commit_loose(self, staged: Staged) -> None:
        self._commit(self._writer.entry.checkpoints, staged)
        self._observer.ledger_changed()
        self.collect_garbage()

    def collect_garbage(self) -> None:
        """A store that denies deletes must not stop the commits."""
        try:
            self._writer.collect_garbage()
        except StoreError as error:
            self._status.warn("PruneFailed", f"cannot delete old objects: {error}")
        else:
            self._status.warn("PruneFailed", None)

    def store(self, save: Save, view: View) -> None:
        """Commit a checkpoint, and in the same entry the ones that it needs."""
        ledger, revises = self._observer.ledger, self._lineage.revised_id(save)
        if revises and self._lineage.only_ctime_moved(save):
            ledger.units[save.name].entries = save.entries
            self._observer.ledger_changed()
            return
        saves = [*([] if save.older else self._missing_needs(save, view)), save]
        self.progress.begin(saves)
        try:
            uploads, entries = self._upload(saves, view)
            listed = self._lineage.arrange(saves, uploads, view, revises)
            self._commit(listed, self.loose.stage_small(view))
        except BaseException:
            self.progress.end(stored=False)
            raise
        finally:
            self.uploader.end_commit()
        for each, upload, after in zip(saves, uploads, entries, strict=True):
            ledger.units[each.name] = Held(
                after, upload.checkpoint.id, True, [*upload.unit.pointers]
            )
            if upload.shared and each.name not in ledger.shared_names:
                ledger.shared_names.append(each.name)
        self._note_commit(save, uploads[-1], revised=revises is not None)
        self.collect_garbage()

    def _store_newest(self, view: View) -> bool:
        for save in reversed(view.saves):
            if not save.older and self.uploader.is_ready(save, view):
                self.store(save, view)
                return True
        return False

    def _store_older(self, view: View) -> bool:
        """One that was passed over, if retention would keep it."""
        for save in reversed(view.saves):
            if save.older and self.uploader.is_ready(save, view):
                if self._lineage.is_wanted(save, view):
                    self.store(save, view)
                else:
                    self._observer.ledger.units[save.name] = Held(save.entries)
                    self._observer.ledger_changed()
                return True
        return False

    def _upload_early(self, view: View) -> bool:
        last = view.saves[-1] if view.saves else None
        return last is not None and not last.older and self.uploader.upload_early(last)

    def _store_loose(self, view: View, urgent: bool) -> bool:
        if not urgent and time.monotonic() < self._loose_due:
            return False
        entries = storable_now(self._observer, view)
        if not entries:
            return False
        self._loose_due = time.monotonic() + LOOSE_PAUSE
        try:
            self.commit_loose(self.loose.stage(view, entries))
        except ChangedError:
            self.loose.overwritten = True
            raise
        return True

    def _upload(self, saves: Sequence[Save], view: View) -> tuple[list[Uploaded], list[Tree]]:
        with ExitStack() as stack:
            pins = [stack.enter_context(self.uploader.pin(save.entries)) for save in saves]
            try:
                # The newest first: a draft of it may be waiting.
                uploads = [
                    self.uploader.upload(save, view, pinned)
                    for save, pinned in zip(saves[::-1], pins[::-1], strict=True)
                ]
            except ChangedError:
                self.uploader.overwritten = True
                raise
            return uploads[::-1], [pinned.release() for pinned in pins]

    def _missing_needs(self, save: Save, view: View) -> list[Save]:
        news = {each.name: each for each in view.saves}
        units = {unit.name: unit for unit in view.survey.units}
        missing = []
        for name in dict.fromkeys(save.unit.needs):
            needed = news.get(name)
            if name == save.name or (self._lineage.stored_id(name) and not needed):
                continue
            if not needed and name in units:
                needed = Save(units[name], entries_of(units[name], view.tree), "new", older=True)
            if needed and self.uploader.is_ready(needed, view):
                missing.append(needed)
            elif not self._lineage.stored_id(name):
                message = f"{save.name} needs {name}, which is neither whole on disk nor stored"
                self._status.warn("NeededCheckpointMissing", message)
        return missing

    def _commit(self, listed: Sequence[Checkpoint], staged: Staged | None) -> None:
        files: LooseFiles | None = staged.files if staged else None
        self._control.retry("commit", self._writer.settle)
        try:
            self._writer.commit(listed, keep=self._keep, files=files)
        except StoreError:
            self._control.retry("commit", self._writer.settle)
        if staged:
            self.loose.committed(staged)
        newest = self._writer.entry.newest
        self._observer.ledger.head = newest.manifest if newest else None

    def _note_commit(self, save: Save, upload: Uploaded, *, revised: bool) -> None:
        ledger, status, entry = self._observer.ledger, self._status, self._writer.entry
        checkpoint, seconds = upload.checkpoint, self.progress.end(stored=True)
        is_newest = entry.newest is not None and entry.newest.id == checkpoint.id
        if is_newest:
            ledger.newest_name, ledger.newest_ns = save.name, max(mtimes(save.entries))
            self._observer.remember(upload.unit.shape)
        self._observer.ledger_changed()
        if is_newest:  # After the ledger: what the status shows, a restart does not store again.
            status.update(last_checkpoint=summary(checkpoint), upload_seconds=round(seconds, 3))
        self._lost_races = 0
        status.resolve("overwrite")
        status.count("commits")
        status.warn("RetentionBlind", blind_spot(entry.checkpoints, self._keep))
        verb = "revised" if revised else "stored the earlier" if save.older else "stored"
        log.info(
            "%s %s (%s bytes) in %.1f s", verb, checkpoint.name, f"{checkpoint.bytes:,}", seconds
        )
        self.on_commit()

    def _lose_race(self, error: ChangedError) -> None:
        self._lost_races += 1
        if self._lost_races >= LOST_RACES_TO_REPORT:
            self._status.problem(
                "overwrite",
                "OverwrittenTooFast",
                f"{error}, again; save less often, under new names, or leave room for a copy",
            )
        self._control.sleep(min(1.0, 0.02 * self._lost_races))
        self._observer.look(fresh=True)
