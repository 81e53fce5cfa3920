"""The kinds of commit: a new checkpoint, an earlier one, a revision, an unconfirmed snapshot."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime

from piton.errors import StoreError
from piton.run import Checkpoint, Entry, SideFiles, Writer
from piton.run.catalog import Listing
from piton.run.names import escape
from piton.run.retention import blind_spot, retained
from piton.transfer import Transfer
from piton_sidecar.commit import health, placing
from piton_sidecar.commit.alarms import Alarms
from piton_sidecar.commit.directory import WatchedDirectory
from piton_sidecar.commit.executor import CommitExecutor, Uploaded
from piton_sidecar.commit.plan import BY_THEMSELVES, WITH_A_SAVE, Budget, CommitPlan, Planner
from piton_sidecar.commit.recognition import base_of
from piton_sidecar.commit.volume import VolumeState
from piton_sidecar.formats.health.shard_names import real_name
from piton_sidecar.group.rounds import Rounds
from piton_sidecar.layouts.candidates import Candidate
from piton_sidecar.layouts.saves import Save
from piton_sidecar.layouts.snapshots import Snapshot
from piton_sidecar.runtime import history
from piton_sidecar.runtime.control import Control
from piton_sidecar.runtime.status import summary

log = logging.getLogger("piton")


class Commits:
    def __init__(
        self,
        control: Control,
        directory: WatchedDirectory,
        transfer: Transfer,
        writer: Writer,
        volume: VolumeState,
        rounds: Rounds,
    ) -> None:
        self._control, self._status, self._transfer = control, control.status, transfer
        self._writer, self._volume = writer, volume
        self.directory, self.rounds = directory, rounds
        self.executor = CommitExecutor(directory, transfer, writer)
        self.alarms = Alarms(directory, control.status)
        self.on_commit: list[Callable[[], None]] = []
        self.unconfirmed_save: Save | None = None
        self.tried_as_needed: set[Save] = set()
        self.has_bulk = False
        """The last commit left side files for a revision."""
        self._revision_is_overdue = False
        """A save left side files for a revision, and none has been committed since."""
        self._planner = Planner(
            directory.settings.path,
            directory.index,
            lambda keys: writer.catalog.unreferenced(writer.entry, keys),
            volume.is_foreign,
        )

    @property
    def entry(self) -> Entry:
        return self._writer.entry

    def listed(self, save: Save | None) -> Checkpoint | None:
        if save is None or save.stored is None:
            return None
        entry = self._writer.entry
        return entry.find(save.checkpoint_id) if save.checkpoint_id else self._named(save.name)

    def add(self, save: Save) -> None:
        """Make a complete save the run's newest checkpoint."""
        entry, timeline, started = self._writer.entry, self.directory.timeline, time.monotonic()
        judged, confirming = save.complete, self._is_unconfirmed(save)
        base = entry.unconfirmed if confirming else entry.newest
        plan = self._planner.plan(
            self._checked(timeline.snapshot(save)),
            self._listing(base),
            self._budget_beside(save),
            same_save=confirming,
            with_restless=not (confirming and save.successor),
        )
        if not (judged and self._is_available(plan, save)):
            return
        checkpoint, uploaded = self._upload(plan, save, base if confirming else None)
        history.note_save(self._writer, checkpoint)
        labeller, restored = timeline.tracker.labeller, self._volume.restored_id
        listed = placing.appended(self._writer.entry.checkpoints, checkpoint, restored, labeller)
        self._commit(self._assessed(listed, checkpoint), uploaded, unconfirmed=None)
        self.unconfirmed_save, self.tried_as_needed = None, set()
        self._revision_is_overdue |= bool(plan.missing)
        timeline.mark_stored(save, judged, checkpoint.id, head=True)
        self._announce("stored", checkpoint, plan, time.monotonic() - started)

    def _budget_beside(self, save: Save) -> Budget:
        """Saves that come as fast as they are stored would keep a best model out for ever."""
        if self._revision_is_overdue and save.complete and not self._control.hurried:
            return WITH_A_SAVE._replace(size=WITH_A_SAVE.size + save.complete.size)
        return WITH_A_SAVE

    def add_earlier(
        self,
        save: Save,
        *,
        protected: Collection[str] = (),
        interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        """`protected`: names that retention must keep, since a coming checkpoint needs them."""
        timeline, judged, started = self.directory.timeline, save.complete, time.monotonic()
        later = self._later_ids(save)
        snapshot = timeline.snapshot(save)
        # The newest checkpoint's versions of what was written since do not belong to this one.
        snapshot.held = {}
        base = next((each for each in self._writer.entry.checkpoints if each.id in later), None)
        plan = self._planner.plan(snapshot, self._listing(base), WITH_A_SAVE, same_save=False)
        if not (judged and self._is_available(plan, save)):
            self.tried_as_needed.add(save)
            return
        checkpoint, uploaded = self._upload(plan, save, None, interrupted=interrupted)
        listed = placing.inserted(self._writer.entry.checkpoints, checkpoint, later)
        kept = {each.id for each in listed if each.name in map(escape, protected)}
        self._commit(self._assessed(listed, checkpoint), uploaded, protected=kept)
        save.passed_over = False
        timeline.mark_stored(save, judged, checkpoint.id, head=not later)
        self._announce("stored the earlier", checkpoint, plan, time.monotonic() - started)

    def revise(
        self,
        save: Save | None,
        urgent: bool,
        postponed: Collection[str],
        interrupted: Callable[[], bool],
        *,
        final: bool = False,
    ) -> bool:
        """Bring a checkpoint up to date, or the side files of a run that has no checkpoint."""
        timeline, entry, old = self.directory.timeline, self._writer.entry, self.listed(save)
        if old is None and entry.checkpoints:
            return False
        judged, started = save.complete if save else None, time.monotonic()
        snapshot = self._checked(timeline.snapshot(save if old else None))
        if old and save is not timeline.head:
            snapshot = snapshot.of_the_save_alone()
        plan = self._planner.plan(
            snapshot,
            self._listing(old),
            BY_THEMSELVES,
            same_save=save not in self.rounds.reopened,
            with_restless=old is None or (urgent and timeline.tracker.trainer != "gone"),
            postponed=postponed,
            gathers=final,
        )
        self.alarms.note_plan(plan)
        self.has_bulk = bool(plan.send_side) and bool(set(plan.missing).difference(postponed))
        asks = self.rounds.others_have_files and save is timeline.head
        if old and judged and save and save.stored:  # Metrics may be logged after their save.
            asks |= judged.metrics != save.stored.metrics
        if (plan.changes_nothing and not asks) or not self._is_available(plan, None):
            self.rounds.reopened -= {save}
            if save and judged and old:
                save.stored = judged
            return False
        checkpoint, uploaded = self._upload(plan, save, old, revises=True, interrupted=interrupted)
        if old and save and judged:
            listed = placing.revised(self._writer.entry.checkpoints, old, checkpoint)
            self._commit(listed if plan.keeps_own else self._assessed(listed, checkpoint), uploaded)
            save.stored, save.checkpoint_id = judged, checkpoint.id
            if not plan.keeps_own:
                self._announce("revised", checkpoint, plan, time.monotonic() - started)
        else:
            files = SideFiles(manifest=uploaded.manifest, ids=(self._writer.last_id,))
            self._commit((), uploaded, files=files)
        self._revision_is_overdue = False
        self.collect_garbage()
        return True

    def add_unconfirmed(
        self, save: Save | None, *, everything: bool = False, final: bool = False
    ) -> bool:
        entry, timeline = self._writer.entry, self.directory.timeline
        again = self._is_unconfirmed(save)
        base = entry.unconfirmed if again else entry.newest
        plan = self._planner.plan(
            timeline.unconfirmed_snapshot(save),
            self._listing(base),
            BY_THEMSELVES if everything else WITH_A_SAVE,
            same_save=again,
        )
        if plan.changes_nothing or not (plan.send_own or plan.send_side or final):
            return False
        checkpoint, uploaded = self._upload(plan, save, base if again else None, confirmed=False)
        self._commit(self._writer.entry.checkpoints, uploaded, unconfirmed=checkpoint)
        self.unconfirmed_save, self.has_bulk = save, bool(plan.send_side and plan.missing)
        self.collect_garbage()
        return True

    def unconfirmed_files(self) -> Collection[str]:
        own = self._listing(self._writer.entry.unconfirmed).own
        return [path for path, file in own.items() if file.content]

    def is_wanted(self, save: Save) -> bool:
        """Whether retention would keep it."""
        if (keep := self.directory.settings.keep) is None or save.complete is None:
            return True
        owner_id = "000000-000000-_"
        manifest = f"manifests/{owner_id}/{'0' * 32}.json"
        trial = placing.describe(save.complete, owner_id, manifest, datetime.now(UTC))
        listed = placing.inserted(self._writer.entry.checkpoints, trial, self._later_ids(save))
        return any(each is trial for each in retained(listed, keep))

    def collect_garbage(self) -> None:
        """A store that denies deletes must not stop the commits."""
        try:
            self._writer.collect_garbage()
        except StoreError as error:
            self._status.warn(
                "PruneFailed",
                f"cannot delete old objects: {error}; commits go on, and `piton prune` deletes "
                "the objects once the store allows it",
            )
        else:
            self._status.warn("PruneFailed", None)

    def _is_unconfirmed(self, save: Save | None) -> bool:
        """With several nodes, each commit of a save gathers its shares anew."""
        listed = self._writer.entry.unconfirmed is not None and not self.rounds.others
        return listed and save is not None and self.unconfirmed_save is save

    def _listing(self, checkpoint: Checkpoint | None) -> Listing:
        return base_of(self._writer.catalog, self._writer.entry, checkpoint)

    def _assessed(self, listed: Sequence[Checkpoint], changed: Checkpoint) -> list[Checkpoint]:
        return health.assessed(
            listed,
            changed.id,
            lambda checkpoint: self._listing(checkpoint).own,
            lambda path, name: real_name(self.directory.root / path, name),
            fall_back=self.directory.settings.on_unhealthy == "Fallback",
        )

    def _named(self, name: str) -> Checkpoint | None:
        checkpoints, name = self._writer.entry.checkpoints, escape(name)
        return next((each for each in reversed(checkpoints) if each.name == name), None)

    def _later_ids(self, save: Save) -> set[str]:
        """Empty for a save that came after the newest checkpoint."""
        timeline, newest = self.directory.timeline, self._writer.entry.newest
        if not (newest and timeline.head and save.number < timeline.head.number):
            return set()
        later = (each for each in timeline.tracker.saves if each.number > save.number)
        return {
            newest.id,
            *(each.id for each in [next(filter(None, map(self.listed, later)), None)] if each),
        }

    def _checked(self, snapshot: Snapshot) -> Snapshot:
        """A rewrite can keep a file's size and mtime. Only its ctime then shows it."""
        index, root = self.directory.index, self.directory.root
        own = snapshot.candidate.files if snapshot.candidate else {}
        for path, stat in (*own.items(), *snapshot.side.items()):
            entry = index.find(path, stat)
            if entry and entry.record.content and stat.ctime_ns > entry.stat.ctime_ns > 0:
                if self._transfer.matches(root / path, entry.record.content):
                    index.add(stat, entry.record)
                elif (
                    path not in snapshot.databases
                    and self.directory.timeline.tracker.directory.has(path, stat)
                ):
                    index.forget(path)
                    self.executor.drop_folder()
        return snapshot

    def _is_available(self, plan: CommitPlan, save: Save | None) -> bool:
        """Whether each of the save's files is in the bucket or still on the disk."""
        on_disk = self.directory.timeline.tracker.directory
        gone = [
            p for p, s in plan.send_own.items() if not (p in plan.stored_own or on_disk.has(p, s))
        ]
        if gone and save:
            self.alarms.note_skipped(save, gone[0])
        return not gone

    def _upload(
        self,
        plan: CommitPlan,
        save: Save | None,
        base: Checkpoint | None,
        *,
        revises: bool = False,
        confirmed: bool = True,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> tuple[Checkpoint, Uploaded]:
        candidate = plan.snapshot.candidate or Candidate("", {})
        gathering = self.rounds.round(plan, save, confirmed=confirmed)
        with self.alarms.uploading(save), gathering as shares:
            uploaded = self.executor.upload(
                plan, save, base, shares=shares, revises=revises, interrupted=interrupted
            )
        checkpoint = placing.describe(candidate, uploaded.id, uploaded.manifest, datetime.now(UTC))
        needs = [self._needed(candidate, name) for name in candidate.needs if confirmed]
        return checkpoint.but(
            bytes=uploaded.size,
            written=history.written(self._writer, candidate.state, checkpoint.time),
            needs=tuple(each.id for each in needs if each),
            path=escape(plan.snapshot.path or candidate.name),
            last_id=self._writer.last_id,
            missing=len(uploaded.missing) or None,
        ), uploaded

    def _needed(self, candidate: Candidate, name: str) -> Checkpoint | None:
        if not (found := self._named(name)):
            self._status.warn(
                "NeededCheckpointMissing",
                f"{candidate.name} needs {name}, which is neither complete on the disk nor "
                "stored, so a restore will lack it; let the trainer keep more saves",
            )
        return found

    def _commit(
        self,
        listed: Sequence[Checkpoint],
        uploaded: Uploaded,
        protected: Collection[str] = (),
        **changes: Checkpoint | SideFiles | None,
    ) -> None:
        writer, volume, retry = self._writer, self._volume, self._control.retry
        retry("commit", writer.settle)
        head = listed[-1].manifest if listed else None
        if head not in volume.heads:  # Before the entry, since a kill may come right after it.
            volume.heads = [*volume.heads[-1:], head]
            volume.save()
        keep = None if changes.get("unconfirmed") else self.directory.settings.keep
        try:
            writer.commit(listed, keep=keep, protected=protected, **changes)
        except StoreError:
            retry("commit", writer.settle)
        if volume.heads != [head]:
            volume.heads = [head]
            volume.save()
        self.executor.committed(uploaded)
        self._status.warn("CheckpointUnhealthy", health.warning(writer.entry))
        for call in self.on_commit:
            call()

    def _announce(
        self, verb: str, checkpoint: Checkpoint, plan: CommitPlan, seconds: float
    ) -> None:
        status, entry = self._status, self._writer.entry
        if entry.newest and entry.newest.id == checkpoint.id:
            status.update(last_checkpoint=summary(entry.newest), upload_seconds=round(seconds, 3))
            self.has_bulk = bool(plan.missing)
            self.directory.index.prune(self.directory.timeline.tree, plan.send_own)
            self.alarms.note_plan(plan)
        status.count("commits")
        status.update(totals=history.totals(entry))
        status.warn("RetentionBlind", blind_spot(entry.checkpoints, self.directory.settings.keep))
        self.alarms.note_commit(entry)
        log.info(
            "%s %s (%s bytes) in %.1f s", verb, checkpoint.title, f"{checkpoint.bytes:,}", seconds
        )
        self.collect_garbage()
