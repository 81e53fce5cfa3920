"""The checkpoint directory as the sidecar follows it."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from piton.config import Checkpoints, Layout
from piton.errors import DiskError, PitonError
from piton.store import CancelledError, Scope
from piton_sidecar.commit.index import LocalIndex
from piton_sidecar.disk.tree import Tree
from piton_sidecar.disk.watch import Watcher
from piton_sidecar.formats.inspector import DiskInspector
from piton_sidecar.layouts.baseline import Baseline
from piton_sidecar.layouts.candidates import TrainerState
from piton_sidecar.layouts.history import History
from piton_sidecar.layouts.timeline import Timeline


class NotYetError(PitonError):
    """The commit cannot be made now, and nothing is wrong."""


class WatchedDirectory:
    def __init__(self, root: Path, work_dir: Path, settings: Checkpoints) -> None:
        self.root, self.work_dir, self.settings = root, work_dir, settings
        self.trainer: Callable[[], TrainerState] = lambda: "gone"
        self.on_look: list[Callable[[], None]] = []
        self.on_change: list[Callable[[], None]] = []
        self.watcher = Watcher(root, events=not settings.shared)
        self.inspector = DiskInspector(root)
        self.index = LocalIndex()
        self._recheck_at = 0.0
        self._trainer: TrainerState | None = None
        self.restart()

    def restart(
        self,
        baseline: Baseline | None = None,
        history: History | None = None,
        *,
        layout: Layout | None = None,
        nodes: int = 1,
        any_files: bool = False,
    ) -> None:
        """The next look reads the directory anew, as a continuation of `baseline`."""
        self._recheck_at = 0.0
        self.timeline = Timeline(
            layout or self.settings.layout,
            self.inspector,
            baseline=baseline or Baseline(is_stored=self.index.has),
            history=history,
            nodes=nodes,
            any_files_count=any_files,
        )

    def look(self, *, fresh: bool = False) -> Timeline:
        # Ask for the trainer's state first: a listing from before its exit may lack its last files.
        trainer = self.trainer()
        changed, self._trainer = trainer != self._trainer, trainer
        tree, started = self.watcher.tree(fresh=fresh or changed), time.thread_time()
        due = time.monotonic() >= self._recheck_at
        if changed or fresh or due or tree is not self.timeline.tree:
            self.timeline.observe(tree, time.monotonic(), trainer, self.watcher.order)
            delay = self.timeline.recheck_in()
            # A large tree must not be judged without pause because one file stays open.
            least = max(0.02, 10 * (time.thread_time() - started))
            self._recheck_at = math.inf if delay is None else time.monotonic() + max(least, delay)
            for call in self.on_change:
                call()
        for call in self.on_look:
            call()
        return self.timeline

    def logs(self) -> Tree:
        tree = self.timeline.tree
        return {p: tree[p] for p in self.timeline.tracker.unstored["log"] if tree[p].kind == "file"}

    def wait(self, timeout: float) -> None:
        self.watcher.wait(min(timeout, self._recheck_at - time.monotonic()))

    def meanwhile(self, work: Callable[[], None], interrupted: Callable[[], bool]) -> None:
        """Keep looking during a long upload, since saves end and begin while it lasts."""
        scope, cancelled = Scope(), False

        def run() -> None:
            with scope.active():
                work()

        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(run)
            future.add_done_callback(lambda _: self.watcher.wake())
            while not future.done():
                self.wait(1.0)
                if not future.done():
                    with suppress(DiskError):  # The next look reports it.
                        self.look()
                    if not cancelled and (cancelled := interrupted()):
                        scope.cancel()
        try:
            future.result()
        except CancelledError:
            if cancelled:
                raise NotYetError("a newer save goes first") from None
            raise
