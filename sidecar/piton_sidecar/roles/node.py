"""What node 0 and the other nodes of a trainer have in common."""

import logging
import shutil
import threading
from collections.abc import Callable
from typing import Literal

from piton.config import Checkpoints
from piton.errors import DiskError
from piton.run import Checkpoint, FileRecord, Journal
from piton.store import Store, open_store
from piton.transfer import Transfer
from piton_sidecar.checkpoints.ledger import RESTORING, Ledger
from piton_sidecar.checkpoints.observer import Observer, View
from piton_sidecar.checkpoints.restorer import Restorer
from piton_sidecar.checkpoints.station import Station
from piton_sidecar.engine.board import summary
from piton_sidecar.engine.chores import Chore
from piton_sidecar.engine.control import Control
from piton_sidecar.engine.mirrors import MirrorChore, Mirrors
from piton_sidecar.engine.site import Site
from piton_sidecar.engine.state import tell_resume

log = logging.getLogger("piton")

TICK = 0.25
Mode = Literal["fresh", "resume", "init"]


class Node:
    def __init__(self, site: Site, control: Control) -> None:
        self.site = site
        self.control = control
        self.board = control.board
        self.store = open_store(site.job.storage)
        self.transfer = self.transfer_for(self.store)
        self.chores: list[Chore] = []
        self.observer: Observer | None = None
        self.mode: Mode | None = None
        self._news = threading.Event()
        self._shown: View | None = None
        control.on_news(self._wake)
        self.board.update(node_rank=site.rank)

    def transfer_for(self, store: Store) -> Transfer:
        transfer = Transfer(store)
        self.control.on_abort(transfer.cancel)
        return transfer

    def open(self, url: str) -> Store:
        """Another prefix, with the run's endpoint and credentials."""
        return open_store(self.site.job.storage.model_copy(update={"url": url}))

    def prepare(self, *, started: bool) -> None:
        site = self.site
        site.make_directories()
        if site.job.inputs and not started:
            from piton_sidecar.inputs import fetch_inputs

            inputs = [(each.url, site.local(each.path)) for each in site.job.inputs]
            self.control.persist("inputs", lambda: fetch_inputs(site.job.storage, inputs))

    def load_ledger(self) -> Ledger | None:
        return Ledger.load(self.site.work_dir / "ledger.json", self.store.url)

    def new_ledger(self, head: str | None = None) -> Ledger:
        return Ledger(self.site.work_dir / "ledger.json", self.store.url, head)

    def observe(self, settings: Checkpoints, ledger: Ledger | None) -> Observer:
        """Replaces the last observer. Only once no earlier process can be using the pins."""
        if self.observer:
            self.observer.watcher.close()
        shutil.rmtree(self.site.work_dir / "pins", ignore_errors=True)
        root = self.site.local(settings.path)
        self.observer = Observer(root, settings, ledger or self.new_ledger())
        return self.observer

    def station(self, observer: Observer) -> Station:
        return Station(observer, self.transfer, self.site.work_dir, self.board)

    def restorer(self, observer: Observer) -> Restorer:
        def is_wanted(file: FileRecord) -> bool:
            everything = observer.settings.restore == "all" or observer.settings.shared
            # The shares of ranks that no longer exist go to every node.
            mine = file.node in (0, self.site.rank) or file.node >= self.site.job.nodes
            return everything or mine or file.kind == "dir"

        return Restorer(self.station(observer), is_wanted)

    def install(
        self, restorer: Restorer, mode: Mode, checkpoint: Checkpoint | None, head: str | None
    ) -> None:
        self.new_ledger(RESTORING).save()
        ledger = self.new_ledger(head)
        restorer.install(ledger, own_run=mode == "resume", share=self.site.open_permissions)
        ledger.save()
        self.announce_start(mode, checkpoint, restorer.resume_path())

    def announce_start(self, mode: Mode, checkpoint: Checkpoint | None, path: str | None) -> None:
        self.mode = mode
        tell_resume(self.site.state_dir, mode, path, checkpoint.step if checkpoint else None)
        self.board.update(restored=summary(checkpoint))
        if checkpoint:
            verb = "resuming from" if mode == "resume" else "starting from another run's"
            log.info("%s %s", verb, checkpoint.name)
        else:
            log.info("%s has no checkpoint: a fresh start", self.store.url)

    def init_journal(self, settings: Checkpoints) -> Journal | None:
        return Journal(self.open(settings.init_from.url)) if settings.init_from else None

    def start_chores(self, generation: str, checkpoint_first: Callable[[], bool]) -> None:
        mirrors = Mirrors(
            self.site,
            self.control,
            self.store,
            origin=generation,
            should_yield=lambda: self.control.hurried and checkpoint_first(),
        )
        self.chores += mirrors.of_directories()
        if self.observer:
            chore = mirrors.among_checkpoints(self.observer.settings.path)
            self.observer.on_view.append(lambda view: self._show_logs(chore, view))
            self.chores.append(chore)
        for each in self.chores:
            each.start()
        self.board.update(phase="Running")

    def tolerate_disk(self, work: Callable[[], bool]) -> bool:
        """While the trainer runs, a disk fault may pass, and must not end the training."""
        try:
            worked = work()
        except DiskError as error:
            self.board.failing("checkpoints on disk", error)
            self.control.sleep(1.0)
            return True
        self.board.resolve("checkpoints on disk")
        return worked

    def rest(self, seconds: float) -> None:
        if self.observer:
            self.observer.wait(seconds)
        else:
            self._news.wait(seconds)
            self._news.clear()

    def finish_chores(self) -> None:
        for chore in self.chores:
            chore.stop()
        for chore in self.chores:
            chore.finish()

    def close(self) -> None:
        for chore in self.chores:
            chore.stop()
        if self.observer:
            self.observer.watcher.close()

    def _wake(self) -> None:
        self._news.set()
        if self.observer:
            self.observer.watcher.wake()

    def _show_logs(self, chore: MirrorChore, view: View) -> None:
        if view is not self._shown:
            self._shown = view
            chore.show({path: view.tree[path] for path in view.survey.logs})
