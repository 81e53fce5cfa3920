"""The life of a checkpoint directory: which saves have ended, and what stood on disk then."""

from collections.abc import Mapping
from dataclasses import replace

from piton.config.layout import Layout
from piton.run.entry import FIXED_NAME
from piton_sidecar.disk.tree import Tree
from piton_sidecar.formats.contents import Inspector
from piton_sidecar.layouts import markers, names, records
from piton_sidecar.layouts.baseline import Baseline
from piton_sidecar.layouts.candidates import Candidate, Problem, TrainerState
from piton_sidecar.layouts.detection import Detector
from piton_sidecar.layouts.history import History
from piton_sidecar.layouts.judge import count_shares
from piton_sidecar.layouts.saves import TICK_SECONDS, Save
from piton_sidecar.layouts.snapshots import Snapshot, SnapshotBuilder, is_regular
from piton_sidecar.layouts.tracker import SaveTracker

CAVEAT = (
    "no file marks the end of a save, so a save counts as complete when it has written what those "
    "before it wrote, and the first when it has rested. To be certain, write a file such as DONE "
    "last and name it in layout.rules.marker or --marker"
)


class Timeline:
    """Give it each listing of the directory, with the time. It reads files only by `inspector`."""

    def __init__(
        self,
        layout: Layout,
        inspector: Inspector,
        *,
        baseline: Baseline | None = None,
        history: History | None = None,
        nodes: int = 1,
        any_files_count: bool = False,
    ) -> None:
        """`any_files_count`: a directory with no weights is a checkpoint too, as for a push."""
        self._inspector, self._baseline = inspector, baseline or Baseline()
        self._nodes, self._any_files_count = nodes, any_files_count
        history = history or History()
        self.history = history if history.nodes == nodes else History(history.layout, nodes)
        self._detector = Detector(layout, self.history.layout)
        self._detector.keep(self._baseline.head.files if self._baseline.head else ())
        self._unread = True
        self._whole_directory: Save | None = None
        self._held: set[Save] | None = None
        self.trainer_announces = False
        """It says when its saves end, or is expected to."""
        self.tree: Tree = {}
        self.tracker = self._new_tracker()
        self.changes = 0
        """Rises whenever a snapshot may have changed."""

    @property
    def layout(self) -> str:
        return self._detector.name

    @property
    def trainer(self) -> TrainerState:
        return self.tracker.trainer

    @property
    def head(self) -> Save | None:
        """The save of the run's newest checkpoint."""
        return self.tracker.head

    @property
    def caveat(self) -> str | None:
        tracker = self.tracker
        begun = any(save.state() for save in tracker.saves[-2:])
        inferred = begun and not self.trainer_announces
        return CAVEAT if inferred and tracker.labeller.quiet_seconds else None

    def observe(
        self,
        tree: Tree,
        now: float,
        trainer: TrainerState,
        order: Mapping[str, int] | None = None,
    ) -> None:
        old, self.tree, tracker = self.tree, tree, self.tracker
        changed = {} if tree is old else {p: s for p, s in tree.items() if old.get(p) != s}
        removed = () if tree is old else old.keys() - tree.keys()
        self._detector.forget(removed)
        labeller = self._detector.see(tree, changed, now, trainer)
        before = self._verdicts(), tracker.trainer
        if self._unread or labeller != tracker.labeller:
            self._replay(now, trainer)
        else:
            tracker.observe(tree, changed, removed, order or {}, now, trainer)
        if runs := self.tracker.boundaries.runs - self.tracker.labeller.containers:
            self._detector.note_runs(runs)
            self._replay(now, trainer)
        while self._detector.is_hint and (trainer == "succeeded" or len(self.tracker.saves) > 1):
            self._detector.disprove()
            self._replay(now, trainer)
        self._take_whole_directory(now, trainer)
        logs = self.tracker.unstored["log"]
        if removed or changed.keys() - logs or before != (self._verdicts(), trainer):
            self.changes += 1

    @property
    def is_held(self) -> bool:
        """The trainer has said that it is inside a save."""
        return self._held is not None

    def hold(self, *, shows_a_part: bool) -> None:
        """`shows_a_part`: the last listing was made inside the save, and not before it."""
        last = self.tracker.saves[-1:]
        if shows_a_part:
            self._held = {save for save in last if not save.announced}
        elif self._held is None:
            self._held = {save for save in last if not save.complete}

    def release(self, span: tuple[float, float] | None, step: int | None = None) -> None:
        """The trainer is between saves. `span`: when its last one began and ended, as it says."""
        self.changes += self.is_held
        self._held = None
        for save in self.tracker.saves[-3:] if span else ():
            within = span and span[0] - TICK_SECONDS <= save.ended and save.began <= span[1]
            if within and not save.announced:
                save.announced, save.announced_step = True, step
                self.tracker.rejudge(save)
                self.changes += 1

    def recheck_in(self) -> float | None:
        return self.tracker.recheck_in

    def unstored(self) -> list[Save]:
        """The complete saves after the head, newest first."""
        return [save for save in reversed(self._after_head()) if self._is_due(save)]

    def older(self) -> list[Save]:
        """The complete saves before the head that the bucket lacks in this form, newest first."""
        saves, head = self.tracker.saves, self.head
        return [
            save
            for save in reversed(saves[: saves.index(head)] if head in saves and head else [])
            if save.name != FIXED_NAME and self._is_due(save) and self._has_news(save)
        ]

    def pending(self) -> Save | None:
        """The newest save, if it is not known to be complete."""
        last = self.tracker.boundaries.last
        return last if last and last.parts and not last.complete else None

    def unconfirmed(self) -> list[Save]:
        """The saves after the newest complete one."""
        saves = self._after_head()
        complete = [i for i, save in enumerate(saves) if save.complete and self.is_checkpoint(save)]
        return [save for save in saves[complete[-1] + 1 if complete else 0 :] if not save.complete]

    def find(self, name: str) -> Save | None:
        return next(
            (s for s in reversed(self.tracker.saves) if s.name == name and s.complete), None
        )

    def may_need(self, save: Save) -> bool:
        declared = self.tracker.labeller.rules.checkpoints
        return bool(self._nodes > 1 or declared or (save.complete and save.complete.needs))

    def snapshot(self, save: Save | None) -> Snapshot:
        """After a complete save. With none, the side files alone."""
        saves = self.tracker.saves
        later = saves[saves.index(save) + 1 :] if save else saves
        held = [each for each in later if not each.complete or self.is_checkpoint(each)]
        return self._builder().confirmed(save, held)

    def unconfirmed_snapshot(self, save: Save | None) -> Snapshot:
        return self._builder().unconfirmed(save)

    def shape(self, save: Save | None) -> tuple[str, ...]:
        """The history, with this save, for whoever continues from it."""
        last = self.tracker.pattern(save) if save and save.parts and not save.learned else None
        return replace(self.history, layout=self.layout).encode(last)

    def problems_with_shares(self, save: Save, own: Candidate, shares: Tree) -> list[Problem]:
        return self.tracker.judge.with_shares(save, own, shares)

    def learn_shares(self, candidate: Candidate, shares: Tree) -> None:
        if self._nodes > 1:
            union = replace(candidate, files={**candidate.files, **shares})
            directory = replace(self.tracker.directory, tree=union.files)
            counted = markers.counted(union, directory, self.tracker.labeller.rules)
            self.history.add_shares(count_shares(shares, counted))

    def mark_stored(
        self, save: Save, candidate: Candidate, checkpoint_id: str, *, head: bool
    ) -> None:
        save.stored, save.checkpoint_id = candidate, checkpoint_id
        self.history.layout = self.layout
        if save not in self.tracker.saves:  # The layout has changed during the upload.
            if head:
                self._baseline = replace(self._baseline, head=candidate, head_id=checkpoint_id)
                self.tracker.head = None
                self._replay(self.tracker.now, self.tracker.trainer)
        elif head:
            self.tracker.head = save
        self.changes += 1

    def _after_head(self) -> list[Save]:
        saves, head = self.tracker.saves, self.head
        return saves[saves.index(head) + 1 :] if head else saves

    def is_checkpoint(self, save: Save) -> bool:
        """A lighter save, such as of predictions alone, only revises the checkpoint before."""
        if not save.parts or self.tracker.labeller.has_marker or not self.head:
            return True
        return save.rank >= self.history.main_rank

    def _is_due(self, save: Save) -> bool:
        if save.passed_over or save in (self._held or ()):
            return False
        return save.complete is not None and self.is_checkpoint(save)

    @staticmethod
    def _has_news(save: Save) -> bool:
        now, then = save.complete, save.stored
        return then is None or (now is not None and now is not then and now.files != then.files)

    def _verdicts(self) -> object:
        return [
            (save, save.complete and save.complete.metrics, len(save.unsettled))
            for save in self.tracker.saves[-3:]
        ]

    def _builder(self) -> SnapshotBuilder:
        return SnapshotBuilder(self.tracker, self._baseline.is_stored)

    def _new_tracker(self) -> SaveTracker:
        labeller = self._detector.see(self.tree, {}, 0.0, "gone")
        return SaveTracker(labeller, self._inspector, self.history, self._nodes)

    def _replay(self, now: float, trainer: TrainerState) -> None:
        if (head := self.head) and head.stored:
            self._baseline = replace(self._baseline, head=head.stored, head_id=head.checkpoint_id)
        # What only an unconfirmed snapshot has must not pass for an earlier checkpoint.
        unconfirmed = {path for save in self._after_head() for path in save.paths()}
        is_stored = self._baseline.is_stored
        baseline = replace(
            self._baseline,
            is_stored=lambda path, stat: path not in unconfirmed and is_stored(path, stat),
        )
        self.tracker, self._unread, self._whole_directory = self._new_tracker(), False, None
        self.tracker.begin(self.tree, baseline, now, trainer)

    def _take_whole_directory(self, now: float, trainer: TrainerState) -> None:
        """With no weights in sight, a database or whatever else was written is the checkpoint."""
        tracker, head = self.tracker, self.head
        if tracker.boundaries.last or tracker.labeller.has_marker or self._nodes > 1:
            return
        if tracker.labeller.rules.checkpoints:
            return
        ended = trainer == "succeeded" or self._any_files_count
        files: Tree = {}
        if ended:
            files = self._regular_files()
        elif head or self._whole_directory or not any(map(_is_study, tracker.written)):
            return
        studies = any(map(_is_study, tracker.members.unnumbered))
        worthy = studies or not all(names.is_settings(path) for path in files)
        current = self._whole_directory or head
        known = current and current.complete and current.complete.files.keys() == files.keys()
        if not worthy or (known and all(self._baseline.is_stored(*each) for each in files.items())):
            return
        if self._whole_directory and not self._whole_directory.stored:
            tracker.saves.remove(self._whole_directory)
        candidate = Candidate(FIXED_NAME, files)
        candidate.step = records.step(candidate, tracker.directory, tracker.labeller.rules)
        save = Save(max(tracker.written.values(), default=0) + 1, now, now, learned=True)
        save.candidate = save.complete = candidate
        tracker.saves.append(save)
        self._whole_directory = save

    def _regular_files(self) -> Tree:
        tracker = self.tracker
        members = (each for family in tracker.members.families.values() for each in family.values())
        paths = tracker.members.unnumbered.union(*(member.paths for member in members))
        return {
            path: self.tree[path]
            for path in paths
            if self.tree[path].kind != "dir"
            and is_regular(path)
            and not names.is_database(path)
            and not tracker.directory.contents(path).flaw
        }


def _is_study(path: str) -> bool:
    return names.is_database(path) and not names.lies_in(path, names.TRACKERS)
