"""The checkpoint directory of a trainer that may say when it saves."""

from collections.abc import Callable
from pathlib import Path

from piton.config import Checkpoints
from piton_sidecar.commit.directory import WatchedDirectory
from piton_sidecar.disk.tree import Tree
from piton_sidecar.disk.watch import Watcher
from piton_sidecar.runtime.reports import Reports, read_reports

_POLL_SECONDS = 0.05
"""While a save is under way. Its end need not change the directory."""


class _BetweenSavesWatcher(Watcher):
    """While the trainer says that it saves, the listing stays as it was before."""

    def __init__(self, root: Path, state_dir: Path, *, events: bool) -> None:
        super().__init__(root, events=events)
        self._state_dir = state_dir
        self._shown: Tree | None = None
        self._shown_saves = 0
        self._unshown_order: dict[str, int] = {}
        self.reports = Reports()
        self.inside_a_save = self.shows_a_part = False
        self.succeeded: Callable[[], bool] = lambda: False

    def tree(self, *, fresh: bool = False) -> Tree:
        before = read_reports(self._state_dir)
        news = (before.saves, before.last_save) != (self.reports.saves, self.reports.last_save)
        tree = super().tree(fresh=fresh or news)
        after = read_reports(self._state_dir)
        unfinished = after.saving or (after.torn and not self.succeeded())
        self.inside_a_save = unfinished or before.saving or before.saves != after.saves
        self.reports = before
        earlier = max(self._unshown_order.values(), default=-1) + 1
        self._unshown_order |= {path: earlier + index for path, index in self.order.items()}
        # A trainer may begin the next save before any look has fallen between the two.
        if self._shown is None or not self.inside_a_save or before.saves != self._shown_saves:
            self._shown, self._shown_saves = tree, before.saves
            self.shows_a_part = self.inside_a_save
            self.order, self._unshown_order = self._unshown_order, {}
        else:
            self.order = {}
        return self._shown

    def wait(self, timeout: float) -> None:
        super().wait(min(timeout, _POLL_SECONDS) if self.reports.saving else timeout)


class ReportedDirectory(WatchedDirectory):
    watcher: _BetweenSavesWatcher

    def __init__(self, root: Path, work_dir: Path, settings: Checkpoints, state_dir: Path) -> None:
        super().__init__(root, work_dir, settings)
        self.watcher.close()
        self.watcher = _BetweenSavesWatcher(root, state_dir, events=not settings.shared)
        self.watcher.succeeded = lambda: self.trainer() == "succeeded"
        self.on_look.append(self._tell_timeline)

    @property
    def reports(self) -> Reports:
        """As they were before the last look."""
        return self.watcher.reports

    def _tell_timeline(self) -> None:
        watcher, last = self.watcher, self.timeline.tracker.boundaries.last
        expected = self.settings.hook and (last is None or last.learned)  # Restored, not saved.
        self.timeline.trainer_announces = expected or bool(watcher.reports.all)
        if watcher.inside_a_save:
            self.timeline.hold(shows_a_part=watcher.shows_a_part)
        else:
            self.timeline.release(watcher.reports.last_save, watcher.reports.last_step)
