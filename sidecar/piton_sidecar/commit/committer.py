"""Decides what to store next. The newest save goes first."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from piton.errors import ChangedError, DiskError
from piton.run import Writer
from piton.transfer import Transfer
from piton_sidecar.commit.commits import Commits
from piton_sidecar.commit.directory import NotYetError, WatchedDirectory
from piton_sidecar.commit.volume import VolumeState
from piton_sidecar.group.coordinator import Coordinator
from piton_sidecar.group.rounds import Rounds
from piton_sidecar.layouts.saves import Save
from piton_sidecar.runtime.control import Control

EARLY_BYTES = 1 << 20
"""Less than this is not worth sending while the save is still being written."""
UNCONFIRMED_AFTER = 0.5
"""Seconds of rest after which a save that no rule has confirmed is stored all the same."""
MARKER_PATIENCE = 2.0
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 5.0
"""Between revisions. It doubles until the next save, since a side file may change at every step."""


class Committer:
    def __init__(
        self,
        control: Control,
        directory: WatchedDirectory,
        transfer: Transfer,
        writer: Writer,
        volume: VolumeState,
        coordinator: Coordinator,
    ) -> None:
        self._control, self._directory, self._transfer = control, directory, transfer
        rounds = Rounds(directory, coordinator, volume, control.status)
        self.commits = Commits(control, directory, transfer, writer, volume, rounds)
        self.alarms = self.commits.alarms
        self.busy = False
        """Something is on its way to the bucket."""
        self._revised: object = None
        self._revised_at, self._pause = -math.inf, FIRST_PAUSE
        self._changed: tuple[int, float, float] = (0, 0.0, 0.0)
        self._unconfirmed: object = None
        self._due = math.inf
        self._was_interrupted = False

    def advance(self, *, urgent: bool = False, backfill: bool = True) -> bool:
        """Do the most pressing piece of work. False when there is none."""
        timeline = self._directory.look()
        self._due, self.busy = math.inf, True
        try:
            if timeline.is_held:
                return self._store_newest()
            return (
                self._store_newest()
                or self._store_unconfirmed(urgent)
                or self._revise(urgent, backfill)
                or (backfill and self._store_older())
            )
        except NotYetError:
            return True
        except ChangedError as error:
            if timeline.is_held:  # No look can show the change before the trainer ends its save.
                return False
            self._control.sleep(self.alarms.lost_a_race(error))
            self._directory.look(fresh=True)
            return True
        finally:
            self.busy = False

    def drain(self, *, backfill: bool = False, until: float = math.inf) -> None:
        """Store all that can be stored now."""
        while time.monotonic() < until and self._control.retry(
            "store", lambda: self.advance(urgent=True, backfill=backfill)
        ):
            pass

    def finish(self) -> None:
        """After a trainer has succeeded. What no rule calls complete is stored as unconfirmed."""
        timeline, commits = self._directory.timeline, self.commits
        self._repeat(lambda: commits.revise(timeline.head, True, (), lambda: False, final=True))
        left = self.alarms.left_at_exit() + ["another node's files"] * commits.rounds.has_leftovers
        if left and not self.alarms.unreadable:
            save = timeline.pending() or next(iter(timeline.unstored()), None)
            self._repeat(lambda: commits.add_unconfirmed(save, everything=True, final=True))
        self.alarms.report_exit(left, commits.entry, self._transfer.store.url)

    def close(self) -> None:
        """Raises if the trainer left a file that cannot be read."""
        self.commits.executor.drop_folder()
        self.commits.collect_garbage()
        if self.alarms.unreadable:
            raise DiskError(self.alarms.unreadable)

    def _repeat(self, commit: Callable[[], bool]) -> None:
        with suppress(NotYetError):  # A node has fallen silent, which fails the run.
            while self._control.retry("store", commit) and self.commits.has_bulk:
                pass

    def expects_more(self) -> bool:
        """Whether something on disk is not stored, and may yet be with no help from the trainer."""
        timeline = self._directory.timeline
        save = timeline.pending() or timeline.head
        undecided = save is not None and any(each.recheck_in for each in save.problems)
        return undecided or self.commits.rounds.expects_more() or bool(self.alarms.unreadable)

    def due_in(self) -> float:
        """Seconds until there may be work with no change on disk."""
        return self._due - time.monotonic()

    def _store_newest(self) -> bool:
        timeline, commits = self._directory.timeline, self.commits
        save = next(filter(commits.rounds.may_ask, timeline.unstored()), None)
        if save is None:
            return False
        if self._only_touched(save):
            timeline.tracker.withdraw(save)
            timeline.tracker.rejudge(save.rewrites or save)
            timeline.changes += 1
        elif not self._store_needed(save):
            commits.add(save)
            self._revised_at, self._pause = -math.inf, FIRST_PAUSE
        return True

    def _store_needed(self, save: Save) -> bool:
        """An earlier save without which the framework would not resume from this one."""
        timeline, commits = self._directory.timeline, self.commits
        candidate = timeline.snapshot(save).candidate if timeline.may_need(save) else None
        names = candidate.needs if candidate else ()
        for needed in filter(None, map(timeline.find, names)):
            wanted = needed.number < save.number and not commits.listed(needed)
            possible = needed.is_on(timeline.tracker.directory) and commits.rounds.may_ask(needed)
            if wanted and possible and needed not in commits.tried_as_needed:
                commits.add_earlier(needed, protected=names)
                return True
        return False

    def _only_touched(self, save: Save) -> bool:
        """Whether a numbered save's files got new times, and the same bytes."""
        earlier, index = save.rewrites, self._directory.index
        if not (earlier and earlier.stored and save.complete and self.commits.listed(earlier)):
            return False
        old, new = earlier.stored.files, save.complete.files
        if old.keys() != new.keys() or any(old[path].size != new[path].size for path in new):
            return False
        entries = {p: index.find(p, old[p]) for p in new if old[p].version != new[p].version}
        for path, entry in entries.items():
            content = entry and entry.record.content
            if not (content and self._transfer.matches(self._directory.root / path, content)):
                return False
        for path, entry in entries.items():
            if entry:
                index.add(new[path], entry.record)
        return True

    def _store_unconfirmed(self, urgent: bool) -> bool:
        timeline, commits = self._directory.timeline, self.commits
        save, trainer = timeline.pending(), timeline.trainer
        if commits.rounds.others:  # Only for a trainer that waits, since each try is a round.
            waits = urgent and trainer == "running" and not commits.rounds.expects_more()
            save = (save or next(iter(timeline.unstored()), None)) if waits else None
        if save is None or save.candidate is None or trainer == "unwatched":
            return False
        if trainer != "running" and not self._is_whole(save):
            return False  # What is left at a successful end is stored by `finish`.
        files = save.candidate.files
        state = (save, urgent and timeline.changes, [stat.version for stat in files.values()])
        if state == self._unconfirmed:
            return False
        patience = UNCONFIRMED_AFTER if timeline.tracker.labeller.is_heuristic else MARKER_PATIENCE
        rested_at = save.touched_at + patience
        if self._is_whole(save) and (urgent or time.monotonic() >= rested_at):
            self._unconfirmed = state if commits.rounds.others else self._unconfirmed
            worked = commits.add_unconfirmed(save, everything=urgent)
            self._unconfirmed = None if urgent and worked and commits.has_bulk else state
            return worked
        self._due = min(self._due, rested_at) if self._is_whole(save) else self._due
        return self._is_worth_sending_early(save) and commits.add_unconfirmed(save)

    def _is_whole(self, save: Save) -> bool:
        on_disk = self._directory.timeline.tracker.directory
        return bool(save.candidate and save.candidate.files) and all(
            on_disk.has(path, stat) and not on_disk.contents(path).flaw
            for path, stat in (save.candidate.files if save.candidate else {}).items()
        )

    def _is_worth_sending_early(self, save: Save) -> bool:
        """Whether to upload a save's whole files before it ends.

        That must not replace an unconfirmed snapshot that has more.
        """
        directory, commits = self._directory, self.commits
        on_disk, other = directory.timeline.tracker.directory, commits.unconfirmed_save
        if commits.rounds.others or commits.executor.copies_first:
            return False
        if other and other is not save and not other.stored:
            return False
        files = save.candidate.files if save.candidate else {}
        if other is save and any(
            path in files and not directory.index.has(path, files[path])
            for path in commits.unconfirmed_files()
        ):
            return False  # Its files are closed before they are done.
        return (
            sum(
                stat.size
                for path, stat in files.items()
                if not directory.index.has(path, stat)
                and on_disk.has(path, stat)
                and not on_disk.contents(path).flaw
            )
            >= EARLY_BYTES
        )

    def _revise(self, urgent: bool, backfill: bool) -> bool:
        timeline, now = self._directory.timeline, time.monotonic()
        head, rounds = timeline.head, self.commits.rounds
        older = timeline.older() if backfill else []
        state = (timeline.changes, urgent, len(older))
        asked = head in rounds.reopened or rounds.others_have_files
        if (state == self._revised and not asked) or not rounds.may_ask(head):
            return False
        seen, first_at, last_at = self._changed
        if seen != timeline.changes:
            first_at, last_at = first_at if first_at > self._revised_at else now, now
            self._changed = timeline.changes, first_at, last_at
        # A deletion or a pair of files should be seen whole, so the directory gets a moment's rest.
        due = max(self._revised_at + self._pause, min(last_at + 0.3, first_at + LONGEST_PAUSE))
        if not (urgent or asked or self.commits.has_bulk) and now < due:
            self._due = min(self._due, due)
            return False
        postponed = {path for save in older for path in save.state()}
        with self._yielding() as interrupted:
            worked = self.commits.revise(head, urgent, postponed, interrupted)
        self._revised = None if worked and self.commits.has_bulk else (timeline.changes, *state[1:])
        self._changed = timeline.changes, 0.0, last_at
        if worked:
            self._revised_at = time.monotonic()
            self._pause = max(min(2 * self._pause, LONGEST_PAUSE), 4 * (self._revised_at - now))
        return worked

    def _store_older(self) -> bool:
        """One that was passed over, if retention would keep it, or one that has gained files."""
        commits = self.commits
        timeline, rounds = self._directory.timeline, commits.rounds
        for save in filter(rounds.may_ask, [*timeline.older(), *rounds.reopened - {timeline.head}]):
            with self._yielding() as interrupted:
                if commits.listed(save):
                    commits.revise(save, True, (), interrupted)
                elif save.stored or not commits.is_wanted(save):
                    save.passed_over = True
                    rounds.reopened.discard(save)
                elif not self._store_needed(save):
                    commits.add_earlier(save, interrupted=interrupted)
            return True
        return False

    @contextmanager
    def _yielding(self) -> Iterator[Callable[[], bool]]:
        """Other uploads make way for a new save, but never twice in a row, so that they end."""
        may_yield, self._was_interrupted = not self._was_interrupted, False

        def interrupted() -> bool:
            waiting = filter(self.commits.rounds.may_ask, self._directory.timeline.unstored())
            self._was_interrupted = (may_yield or self._control.hurried) and any(waiting)
            return self._was_interrupted

        yield interrupted
