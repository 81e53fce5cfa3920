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
from piton_sidecar.runtime.control import Control
from piton_sidecar.runtime.mirrors import Mirrors, MirrorWorker
from piton_sidecar.runtime.node_config import NodeConfig
from piton_sidecar.runtime.state_dir import tell_resume
from piton_sidecar.runtime.status import summary
from piton_sidecar.runtime.workers import Worker

log = logging.getLogger("piton")

TICK = 0.25
Mode = Literal["fresh", "resume", "init"]


class Node:
    def __init__(self, config: NodeConfig, control: Control) -> None:
        self.config = config
        self.control = control
        self.status = control.status
        self.store = open_store(config.job.storage)
        self.transfer = self.transfer_for(self.store)
        self.workers: list[Worker] = []
        self.observer: Observer | None = None
        self.mode: Mode | None = None
        self._news = threading.Event()
        self._shown: View | None = None
        control.on_news(self._wake)
        self.status.update(node_rank=config.rank)

    def transfer_for(self, store: Store) -> Transfer:
        transfer = Transfer(store)
        self.control.on_abort(transfer.cancel)
        return transfer

    def open(self, url: str) -> Store:
        """Another prefix, with the run's endpoint and credentials."""
        return open_store(self.config.job.storage.model_copy(update={"url": url}))

    def prepare(self, *, started: bool) -> None:
        config = self.config
        config.make_directories()
        if config.job.inputs and not started:
            from piton_sidecar.inputs import fetch_inputs

            inputs = [(each.url, config.local(each.path)) for each in config.job.inputs]
            self.control.retry("inputs", lambda: fetch_inputs(config.job.storage, inputs))

    def load_ledger(self) -> Ledger | None:
        return Ledger.load(self.config.work_dir / "ledger.json", self.store.url)

    def new_ledger(self, head: str | None = None) -> Ledger:
        return Ledger(self.config.work_dir / "ledger.json", self.store.url, head)

    def observe(self, settings: Checkpoints, ledger: Ledger | None) -> Observer:
        """Replaces the last observer. Only once no earlier process can be using the pins."""
        if self.observer:
            self.observer.watcher.close()
        shutil.rmtree(self.config.work_dir / "pins", ignore_errors=True)
        root = self.config.local(settings.path)
        self.observer = Observer(root, settings, ledger or self.new_ledger())
        return self.observer

    def station(self, observer: Observer) -> Station:
        return Station(observer, self.transfer, self.config.work_dir, self.status)

    def restorer(self, observer: Observer) -> Restorer:
        def is_wanted(file: FileRecord) -> bool:
            everything = observer.settings.restore == "all" or observer.settings.shared
            # The shares of ranks that no longer exist go to every node.
            mine = file.node in (0, self.config.rank) or file.node >= self.config.job.nodes
            return everything or mine or file.kind == "dir"

        return Restorer(self.station(observer), is_wanted)

    def install(
        self, restorer: Restorer, mode: Mode, checkpoint: Checkpoint | None, head: str | None
    ) -> None:
        self.new_ledger(RESTORING).save()
        ledger = self.new_ledger(head)
        restorer.install(ledger, own_run=mode == "resume", share=self.config.open_permissions)
        ledger.save()
        self.announce_start(mode, checkpoint, restorer.resume_path())

    def announce_start(self, mode: Mode, checkpoint: Checkpoint | None, path: str | None) -> None:
        self.mode = mode
        tell_resume(self.config.state_dir, mode, path, checkpoint.step if checkpoint else None)
        self.status.update(restored=summary(checkpoint))
        if checkpoint:
            verb = "resuming from" if mode == "resume" else "starting from another run's"
            log.info("%s %s", verb, checkpoint.name)
        else:
            log.info("%s has no checkpoint: a fresh start", self.store.url)

    def init_journal(self, settings: Checkpoints) -> Journal | None:
        return Journal(self.open(settings.init_from.url)) if settings.init_from else None

    def start_workers(self, generation: str, checkpoint_first: Callable[[], bool]) -> None:
        mirrors = Mirrors(
            self.config,
            self.control,
            self.store,
            origin=generation,
            should_yield=lambda: self.control.hurried and checkpoint_first(),
        )
        self.workers += mirrors.of_directories()
        if self.observer:
            worker = mirrors.among_checkpoints(self.observer.settings.path)
            self.observer.on_view.append(lambda view: self._show_logs(worker, view))
            self.workers.append(worker)
        for each in self.workers:
            each.start()
        self.status.update(phase="Running")

    def tolerate_disk(self, work: Callable[[], bool]) -> bool:
        """While the trainer runs, a disk fault may pass, and must not end the training."""
        try:
            worked = work()
        except DiskError as error:
            self.status.failing("checkpoints on disk", error)
            self.control.sleep(1.0)
            return True
        self.status.resolve("checkpoints on disk")
        return worked

    def rest(self, seconds: float) -> None:
        if self.observer:
            self.observer.wait(seconds)
        else:
            self._news.wait(seconds)
            self._news.clear()

    def finish_workers(self) -> None:
        for worker in self.workers:
            worker.stop()
        for worker in self.workers:
            worker.finish()

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()
        if self.observer:
            self.observer.watcher.close()

    def _wake(self) -> None:
        self._news.set()
        if self.observer:
            self.observer.watcher.wake()

    def _show_logs(self, worker: MirrorWorker, view: View) -> None:
        if view is not self._shown:
            self._shown = view
            worker.show({path: view.tree[path] for path in view.survey.logs})
