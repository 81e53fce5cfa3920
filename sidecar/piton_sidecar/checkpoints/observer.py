"""Looking at the checkpoint directory through its layout."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from piton.config import Checkpoints
from piton.errors import DiskError
from piton_sidecar.checkpoints.ledger import Ledger
from piton_sidecar.checkpoints.saves import Save, find_saves
from piton_sidecar.disk.tree import Tree
from piton_sidecar.disk.watch import Watcher
from piton_sidecar.layouts import DiskEvidence, survey
from piton_sidecar.layouts.model import Context, Shape, Survey, TrainerState

T = TypeVar("T")

HISTORY = 5
"""How many earlier saves' shapes a new one is judged by."""


@dataclass(frozen=True)
class View:
    tree: Tree
    context: Context
    survey: Survey
    saves: list[Save]
    recheck_at: float


class Observer:
    def __init__(self, root: Path, settings: Checkpoints, ledger: Ledger) -> None:
        self.root = root
        self.settings = settings
        self.layout = settings.layout
        self.nodes = 1
        self.ledger = ledger
        self.history: list[Shape] = []
        self.trainer: Callable[[], TrainerState] = lambda: "gone"
        self.on_view: list[Callable[[View], None]] = []
        self.watcher = Watcher(root, events=not settings.shared)
        self.evidence = DiskEvidence(root)
        self._view: View | None = None

    def look(self, *, fresh: bool = False) -> View:
        """The same object as last time if no verdict can have changed."""
        # Read first: files that were listed before the trainer's exit are not its last word.
        trainer, view = self.trainer(), self._view
        # A commit's pins move ctimes with no event. A later scan would cost a second survey.
        rescan = view is None or trainer not in ("running", view.context.trainer)
        tree = self.watcher.tree(fresh=fresh or rescan)
        current = view and view.tree is tree and view.context.trainer == trainer
        if view is None or fresh or not current or time.monotonic() >= view.recheck_at:
            view = self._view = self._survey(tree, trainer)
        for call in self.on_view:
            call(view)
        return view

    def ledger_changed(self) -> None:
        self._view = None
        with suppress(OSError):  # A full disk is when the last checkpoint matters most.
            self.ledger.save()

    def remember(self, shape: Shape) -> None:
        self.history = [*self.history, shape][-HISTORY:]

    def wait(self, timeout: float) -> None:
        recheck_at = self._view.recheck_at if self._view else 0.0
        self.watcher.wait(min(timeout, recheck_at - time.monotonic()))

    def meanwhile(self, work: Callable[[], T]) -> T:
        """Keep looking during a long upload, so that the status and the quiet times stay true."""
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(work)
            future.add_done_callback(lambda _: self.watcher.wake())
            while not future.done():
                self.watcher.wait(1.0)
                if not future.done():
                    with suppress(DiskError):  # The next look reports it.
                        self.look()
            return future.result()

    def _survey(self, tree: Tree, trainer: TrainerState) -> View:
        started = time.thread_time()
        self.evidence.update(tree, trainer_running=trainer == "running")
        self.ledger.forget_vanished(tree)
        context = Context(
            trainer=trainer,
            history=self.history,
            stored={name: held.entries for name, held in self.ledger.units.items()},
            nodes=self.nodes,
        )
        found = survey(self.evidence, self.layout, context)
        saves = find_saves(found, tree, self.ledger)
        delays = [found.recheck_in, *(save.unit.recheck_in for save in saves)]
        delay = min((each for each in delays if each is not None), default=math.inf)
        # A large tree must not be judged without pause because one file stays open.
        recheck_at = time.monotonic() + max(0.02, delay, 10 * (time.thread_time() - started))
        return View(tree, context, found, saves, recheck_at)
