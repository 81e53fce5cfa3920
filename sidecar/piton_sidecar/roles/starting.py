"""How node 0 decides what a generation starts from."""

import time

from piton.config import Checkpoints
from piton.errors import ConfigError, DamagedError
from piton.run import Checkpoint, Entry, Journal, Writer, newest_whole
from piton_sidecar.checkpoints.committer import Committer
from piton_sidecar.checkpoints.ledger import RESTORING
from piton_sidecar.checkpoints.recognition import load_history
from piton_sidecar.checkpoints.restorer import Restorer
from piton_sidecar.foreign import adoption_hint
from piton_sidecar.group.coordinator import Coordinator
from piton_sidecar.layouts.model import TrainerState
from piton_sidecar.roles.node import Mode, Node


class Starting:
    def __init__(self, node: Node, writer: Writer, coordinator: Coordinator | None) -> None:
        self._node = node
        self._writer = writer
        self._coordinator = coordinator
        self._persist = node.control.retry

    def run(self) -> None:
        node, settings, started = self._node, self._node.config.job.checkpoints, time.monotonic()
        writer = self._writer
        node.status.update(phase="Restoring")
        if self._coordinator:
            self._coordinator.await_claims()
        if settings is None:
            self._persist("restore", self._start_fresh)
            node.announce_start("fresh", None, None)
            return
        if self._coordinator is None or settings.shared:
            self._commit_what_is_here(settings)
        restorer = node.restorer(node.observe(settings, node.load_ledger()))
        try:
            mode, chosen = self._persist("restore", lambda: self._choose(restorer, settings))
            self._persist("restore", lambda: restorer.stage_loose(writer.journal, writer.entry))
            if mode == "resume" and chosen:
                self._persist("restore", lambda: self._make_newest(chosen))
            newest = self._writer.entry.newest
            node.install(restorer, mode, chosen, newest.manifest if newest else None)
        finally:
            restorer.close()
        node.status.update(restore_seconds=round(time.monotonic() - started, 3))

    def _commit_what_is_here(self, settings: Checkpoints) -> None:
        """Complete checkpoints that continue this run, or meet an empty one, are not lost."""
        node, entry = self._node, self._writer.entry
        ledger = node.load_ledger()
        trainer: TrainerState = "gone"
        if not (ledger and ledger.continues(entry)):
            if entry.newest or (ledger and ledger.head == RESTORING):
                return
            ledger, trainer = None, "unwatched"
        observer = node.observe(settings, ledger)
        observer.trainer = lambda: trainer
        observer.history = self._persist("restore", lambda: load_history(node.store, entry))
        Committer(node.control, node.station(observer), self._writer).drain(backfill=False)

    def _choose(self, restorer: Restorer, settings: Checkpoints) -> tuple[Mode, Checkpoint | None]:
        self._writer.settle()
        if self._writer.entry.newest:
            return "resume", self._fetch(restorer, "resume", self._writer.journal)
        if source := self._node.init_journal(settings):
            if chosen := self._fetch(restorer, "init", source):
                return "init", chosen
            raise ConfigError(
                f"initFrom: {source.store.url} has no checkpoint; correct the URL, "
                "or adopt plain files with `piton adopt`"
            )
        inputs = [each.url for each in self._node.config.job.inputs]
        if hint := adoption_hint(self._node.store, inputs):
            self._node.status.warn("ForeignFiles", f"the run has no checkpoint, but {hint}")
        self._start_fresh()
        return "fresh", None

    def _start_fresh(self) -> None:
        if self._coordinator:
            self._coordinator.name_start("fresh", None)
            self._coordinator.await_restores()

    def _fetch(self, restorer: Restorer, mode: Mode, journal: Journal) -> Checkpoint | None:
        node, coordinator = self._node, self._coordinator
        transfer = node.transfer_for(journal.store)

        def fetch(entry: Entry, checkpoint: Checkpoint) -> Checkpoint:
            if coordinator:
                coordinator.name_start(mode, checkpoint.id)
            restorer.stage(transfer, entry, checkpoint)
            if coordinator:
                coordinator.await_restores()
            return checkpoint

        def warn(message: str) -> None:
            node.status.warn("CheckpointDamaged", f"{message}; trying the one before")

        chosen = newest_whole(journal, fetch, warn)
        if chosen is None and mode == "resume":
            raise DamagedError(f"the journal of {journal.store.url} vanished during the restore")
        return chosen

    def _make_newest(self, chosen: Checkpoint) -> None:
        """After a fallback, so that retention and followers do not prefer the damaged one."""
        self._writer.settle()
        if self._writer.entry.newest != chosen:
            self._writer.roll_back(chosen)
