"""What the status says of the checkpoint directory. Nothing is left out in silence."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from piton.errors import ChangedError
from piton.run import Entry
from piton_sidecar.commit.directory import WatchedDirectory
from piton_sidecar.commit.plan import CommitPlan
from piton_sidecar.layouts import names
from piton_sidecar.layouts.saves import Save
from piton_sidecar.runtime.status import StatusReporter

STALL_SECONDS = 60.0
"""A file or a save that is incomplete and unchanged for this long is reported."""
SILENCE_SECONDS = 600.0
"""A directory in which no save ends for this long is reported."""
SAVES_TO_REPORT = 3
LOST_RACES_TO_REPORT = 3
_UNREPLACED_TO_REPORT = 8


class Alarms:
    def __init__(self, directory: WatchedDirectory, status: StatusReporter) -> None:
        self._directory, self._status = directory, status
        self._started = time.monotonic()
        self._changes = -1
        self._in_flight: Save | None = None
        self._complete_since: dict[Save, float] = {}
        self._flawed: dict[str, tuple[float, str]] = {}
        self._excluded: dict[str, object] = {}
        self._excluded_writes = self._lost_races = self._lost_saves = 0
        self._side_bytes = 0
        self.unreadable: str | None = None
        directory.on_look.append(self._see)

    @contextmanager
    def uploading(self, save: Save | None) -> Iterator[None]:
        self._in_flight = save
        try:
            yield
            if save:
                save.uploaded = True
        finally:
            self._in_flight = None

    def note_commit(self, entry: Entry) -> None:
        self._lost_races = self._lost_saves = self._excluded_writes = 0
        self._status.resolve("overwrite")
        self._status.warn("NothingSaved", None)
        ignored = next((each for each in entry.checkpoints if each.ignored), None)
        if ignored and entry.newest:
            self._status.warn_once(
                "StepWentBack",
                f"{entry.newest.title} has a lower step than the restored {ignored.title}, so the "
                "trainer seems to have started afresh; make it resume from its directory, and go "
                "back with `piton rollback`",
            )

    def note_skipped(self, save: Save, path: str) -> None:
        save.passed_over = True
        self._status.count("skipped")
        self._lost_saves += 1
        if self._lost_saves >= SAVES_TO_REPORT and not self._in_flight:
            self._report_overwrites(f"{path} was overwritten or deleted before it was stored")

    def lost_a_race(self, error: ChangedError) -> float:
        """Gives the seconds to wait before the next try."""
        self._lost_races += 1
        if self._lost_races >= LOST_RACES_TO_REPORT:
            self._report_overwrites(str(error))
        return min(1.0, 0.02 * self._lost_races)

    def note_plan(self, plan: CommitPlan) -> None:
        snapshot, status, now = plan.snapshot, self._status, time.monotonic()
        self._flawed = {
            path: (self._flawed.get(path, (now,))[0], why) for path, why in snapshot.flawed.items()
        }
        self._side_bytes = sum(snapshot.side[p].size for p in plan.missing if p in snapshot.side)
        self._changes = -1
        for path, why in sorted(plan.refused.items())[:1]:
            if snapshot.side.get(path) and snapshot.side[path].kind == "file":
                remedy = "have the trainer write a copy of it at each save, or name it in --ignore"
                status.warn("FileNotStored", f"{path} is not stored: {why}; {remedy}")
            else:
                status.warn("LinkNotStored", f"{why} and is not stored; copy its target in")
        for path in sorted(snapshot.live & plan.send_side.keys()):
            if names.is_state(path, plan.send_side[path]):
                status.warn_once(
                    "StoredWhileOpen",
                    f"{path} is held open, so it is copied as it is and may be inconsistent; "
                    "have the trainer flush it before each save",
                )
        kept = [root for root, verdict in snapshot.verdicts.items() if not verdict.replaceable]
        if self._directory.settings.keep and len(kept) >= _UNREPLACED_TO_REPORT:
            status.warn_once(
                "OldSavesKept",
                f"retention does not delete {min(kept)} or the rest of its series: "
                f"{snapshot.verdicts[min(kept)].reason}; if a newer one replaces them, describe "
                "their names in layout.rules.checkpoints",
            )

    def left_at_exit(self) -> list[str]:
        """What a trainer that succeeded has left, and no confirmed snapshot has."""
        timeline = self._directory.timeline
        saves = [*timeline.unstored()[:1], *timeline.unconfirmed()[-1:]]
        found = [f"{save.title}: {save.why}" for save in saves]
        return found + [f"{path}: {why}" for path, (_, why) in self._flawed.items()]

    def report_exit(self, left: list[str], entry: Entry, url: str) -> None:
        timeline, status = self._directory.timeline, self._status
        if left and entry.unconfirmed:
            status.warn(
                "IncompleteAtExit",
                f"the trainer left files that are not a complete save ({left[0]}); they are "
                f"stored as an unconfirmed snapshot, and `piton restore {url} DIR --checkpoint "
                f"{entry.unconfirmed.id}` fetches them",
            )
        elif not entry.newest:
            where = self._directory.settings.path
            status.warn("NothingSaved", f"the trainer saved nothing in {where}; check that path")
        temporary = self._excluded.keys() & timeline.tracker.unstored["temporary"]
        if path := max(temporary, key=lambda path: timeline.tree[path].size, default=None):
            message = f"{path} is not stored: it has a temporary name; rename it if you need it"
            status.warn("FileNotStored", message)

    def _report_overwrites(self, what: str) -> None:
        remedy = "save less often, under new names, or leave room on the volume for a copy"
        self._status.problem(
            "overwrite", "OverwrittenTooFast", f"{what}, and that keeps happening; {remedy}"
        )

    def _see(self) -> None:
        timeline, now, status = self._directory.timeline, time.monotonic(), self._status
        if timeline.changes != self._changes:
            self._changes = timeline.changes
            self._read(now)
        waiting = [since for save, since in self._complete_since.items() if not save.stored]
        status.update(pending_seconds=round(now - min(waiting, default=now), 1))
        if problem := self._problem(now):
            status.problem("disk", *problem)
        else:
            status.resolve("disk")
        for path, (since, why) in self._flawed.items():
            if now - since > STALL_SECONDS and timeline.tracker.trainer == "running":
                remedy = "it is stored once it is whole and closed; if it never is, use --ignore"
                status.warn_once("FileNotStored", f"{path} is not stored: {why}; {remedy}")
        self._report_silence(now)

    def _read(self, now: float) -> None:
        timeline, status = self._directory.timeline, self._status
        on_disk, unstored = timeline.tracker.directory, timeline.unstored()
        for save in unstored:
            gone = [path for path, stat in save.state().items() if not on_disk.has(path, stat)]
            if gone and not (save.uploaded or save is self._in_flight):
                self.note_skipped(save, gone[0])
        unstored = [save for save in unstored if not save.passed_over]
        self._complete_since = {save: self._complete_since.get(save, now) for save in unstored}
        last = timeline.pending() or next(iter(unstored), None)
        files = last.candidate.files if last and last.candidate else {}
        status.pending("checkpoints", sum(stat.size for stat in files.values()) + self._side_bytes)
        status.update(layout=timeline.layout)
        if timeline.tracker.saves and any(save.state() for save in timeline.tracker.saves[-2:]):
            status.warn("HeuristicLayout", timeline.caveat)
        suspects = (path for path in (*files, *self._flawed) if on_disk.contents(path).unreadable)
        path = next(suspects, None)
        self.unreadable = path and f"{self._directory.root / path} {on_disk.contents(path).flaw}"
        self._count_excluded_weights()

    def _count_excluded_weights(self) -> None:
        timeline = self._directory.timeline
        tree, unstored = timeline.tree, timeline.tracker.unstored
        paths = (path for use in ("ignored", "temporary") for path in unstored[use])
        weights = {
            p: tree[p].inode
            for p in paths
            if names.is_state(p, tree[p]) or tree[p].size > names.SMALL
        }
        now = {path: (inode, tree[path].mtime_ns // 10**9) for path, inode in weights.items()}
        lasting = any(path in now and now[path] != old for path, old in self._excluded.items())
        self._excluded_writes += lasting or (len(now) > len(self._excluded) > 0)
        self._excluded = dict(now)

    def _problem(self, now: float) -> tuple[str, str] | None:
        timeline = self._directory.timeline
        if self.unreadable:
            return "Unreadable", self.unreadable
        saves = [save for save in timeline.unconfirmed() if save.state()]
        if len(saves) >= SAVES_TO_REPORT:
            message = f"{saves[-2].title}: {saves[-2].why}; {self._remedy()}"
            return (
                "NothingCommitted",
                f"the trainer keeps saving, and nothing is committed: {message}",
            )
        save = timeline.pending()
        if save and (
            now - save.touched_at > STALL_SECONDS or now - save.began_at > 6 * SILENCE_SECONDS
        ):
            return (
                "CheckpointIncomplete",
                f"{save.title} is not stored: {save.why}; {self._remedy()}",
            )
        return None

    def _remedy(self) -> str:
        if marker := self._directory.timeline.tracker.labeller.rules.marker:
            return f"check that each save ends by writing {marker}, and see `piton check`"
        return "see `piton check`, or have each save end by writing a marker such as DONE"

    def _report_silence(self, now: float) -> None:
        timeline, where = self._directory.timeline, self._directory.settings.path
        tracker, head = timeline.tracker, timeline.head
        if tracker.trainer != "running" or timeline.pending() or self._complete_since:
            return
        since = max(self._started, head.touched_at if head else 0)
        limit = max(SILENCE_SECONDS, 3 * (timeline.history.pause or 0)) if head else SILENCE_SECONDS
        if self._excluded and self._excluded_writes >= SAVES_TO_REPORT and not head:
            path = min(self._excluded)
            how = (
                "matches an ignore glob"
                if path in tracker.unstored["ignored"]
                else "has a temporary name"
            )
            message = f"{path} keeps changing and is never stored, since it {how}"
            self._status.warn_once("NothingSaved", f"{message}; rename it, or correct the glob")
        elif now - since > limit and not (head and head.touched_at > self._started + 1):
            self._status.warn_once(
                "NothingSaved",
                f"the trainer has saved no checkpoint in {where} for {limit / 60:.0f} minutes; "
                "if it saves somewhere else, correct the checkpoint path",
            )
