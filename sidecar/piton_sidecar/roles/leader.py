"""Node 0, or the only node: it holds the lock and makes every commit."""

import math
import time
from typing import TYPE_CHECKING

from piton.config import Checkpoints
from piton.errors import DiskError, LockLostError, StoreError
from piton.run import Journal
from piton_sidecar.checkpoints.committer import Committer
from piton_sidecar.checkpoints.leftovers import store_leftovers
from piton_sidecar.checkpoints.observer import Observer
from piton_sidecar.checkpoints.recognition import load_history
from piton_sidecar.group.coordinator import (
    NOTES_PAUSE,
    Coordinator,
    NodeFailedError,
    ReplacedError,
    name_nodes,
)
from piton_sidecar.group.rounds import GroupUploader
from piton_sidecar.layouts.model import TrainerState
from piton_sidecar.roles.node import TICK, Node
from piton_sidecar.roles.starting import Starting
from piton_sidecar.runtime.lease import Lease, probe
from piton_sidecar.runtime.node_config import Session
from piton_sidecar.runtime.state_dir import Waiters
from piton_sidecar.runtime.status import summary

if TYPE_CHECKING:
    from piton_sidecar.roles.publishing import Publishing

BACKFILL_SECONDS = 30.0
"""With no `keep`, how long a finished job goes on storing checkpoints that it had passed over."""


class Leader(Node):
    _lease: Lease | None = None
    _coordinator: Coordinator | None = None
    _committer: Committer | None = None
    _publishing: "Publishing | None" = None
    _swept = False
    _finished = False
    """By this pod's sidecar, before it restarted."""

    def start(self) -> None:
        session = self.config.session()
        self.prepare(started=session.started)
        journal = probe(self.control, self.store, self.config.job.storage)
        if session.started and (last := self.control.retry("store", journal.newest)):
            self._finished = (last.generation, last.state) == (session.generation, "finished")
            if self._finished:  # The other nodes are gone, and would answer no more rounds.
                self.status.update(last_checkpoint=summary(last.newest))
                return
        self._writer = writer = self._begin(journal, session).writer
        self.config.save_session(writer.entry.generation, started=True)
        self.control.retry("store", writer.mark_ready)
        self.status.update(last_checkpoint=summary(writer.entry.newest))
        if settings := self.config.job.checkpoints:
            self._watch_checkpoints(settings)
        committer = self._committer
        self.start_workers(writer.entry.generation, lambda: bool(committer and committer.busy))

    def run(self) -> None:
        if self._finished:
            while self.control.trainer_running:
                self.control.sleep(TICK)
            return
        waiters = Waiters(self.config.state_dir, self.workers)
        while self.control.trainer_running:
            self._tick(waiters)
        self.status.update(phase="Flushing")
        if self._coordinator and self.control.trainer == "succeeded":
            self._coordinator.await_done(lambda: self._tick(waiters))
        self._flush()

    def close(self) -> None:
        super().close()
        if self._lease:
            self._lease.abandon(lost=isinstance(self.control.error, LockLostError))

    def _begin(self, journal: Journal, session: Session) -> Lease:
        config, generation, dead_token = self.config, session.generation, self.config.dead_token
        rivals: set[str] = set()
        while True:
            self._lease = lease = Lease(
                self.control,
                journal,
                config.holder,
                generation=generation,
                nodes=config.job.nodes,
                dead_token=dead_token,
            )
            writer = lease.writer
            config.save_session(writer.entry.generation, started=session.started)
            if config.job.nodes > 1:
                self._coordinator = Coordinator(self.control, writer, config.job.nodes, rivals)
            try:
                if not session.started:
                    Starting(self, writer, self._coordinator).run()
            except ReplacedError:
                lease.stop_beating()
                generation, dead_token = None, config.holder.token
            else:
                return lease

    def _watch_checkpoints(self, settings: Checkpoints) -> None:
        writer, coordinator = self._writer, self._coordinator
        observer = self.observe(settings, self.load_ledger())
        observer.trainer = self._trainer_state
        observer.history = self.control.retry(
            "store", lambda: load_history(self.store, writer.entry)
        )
        station, group = self.station(observer), None
        if coordinator and not settings.shared:
            group = GroupUploader(station, writer, coordinator)
            observer.nodes = self.config.job.nodes
            coordinator.on_late = self._reopen
        self._committer = Committer(self.control, station, writer, group)
        self._committer.on_commit = self._committed
        if settings.publish:
            from piton_sidecar.roles.publishing import Publishing

            self._publishing = Publishing(self.control, writer, self.open(settings.publish.url))
            self.workers.append(self._publishing)

    def _trainer_state(self) -> TrainerState:
        state, others = self.control.trainer, self._coordinator
        if state != "succeeded" or others is None or others.all_succeeded:
            return state
        return "gone" if others.failed or self.control.hurried else "running"

    def _tick(self, waiters: Waiters) -> None:
        waiting = waiters.take()
        if self.tolerate_disk(lambda: self.control.retry("store", lambda: self._work(waiting))):
            return
        if not (self._committer and self._committer.expects_more()):
            waiters.answer()
        self.rest(0.05 if waiting else TICK)

    def _work(self, waiting: bool) -> bool:
        committer, hurried = self._committer, self.control.hurried
        if self._coordinator:
            eager = committer and committer.uploader.expects_more()
            self._coordinator.read_notes(pause=0.5 if eager else NOTES_PAUSE)
        if waiting and self.observer:
            self.observer.look(fresh=True)
        if committer and committer.advance(urgent=waiting, backfill=not hurried):
            return True
        self._sweep()
        return False

    def _sweep(self) -> None:
        """Once, when there is nothing better to do."""
        if not (self._swept or self.control.hurried):
            self._swept = True
            try:
                self._writer.find_orphans()
                self._writer.collect_garbage()
            except StoreError as error:
                self.status.warn("PruneFailed", f"cannot delete what earlier writers left: {error}")

    def _reopen(self, round_id: str) -> None:
        if self._committer and isinstance(self._committer.uploader, GroupUploader):
            self._committer.uploader.reopen(round_id)
            self._committer.look_again()

    def _committed(self) -> None:
        if self._publishing:
            self._publishing.wake()
        restored, newest = self.status.read().restored, self._writer.entry.newest
        if not (self.mode == "resume" and restored and newest):
            return
        if newest.step is not None and restored.step is not None and newest.step < restored.step:
            self.status.warn(
                "StepWentBack",
                f"{newest.name} has a lower step than {restored.name}, which was restored: "
                "the trainer seems to have ignored it; make it resume from its directory",
            )

    def _flush(self) -> None:
        succeeded = self._trainer_state() == "succeeded"
        fault = None
        if self._committer and self.observer:
            try:
                self._flush_checkpoints(self._committer, self.observer, succeeded=succeeded)
            except DiskError as error:  # The samples and logs are still worth storing.
                fault = error
        self.finish_workers()
        if fault:
            raise fault
        # A node can fall silent during the flush.
        succeeded = succeeded and self._trainer_state() == "succeeded"
        if succeeded:
            self._sweep()
        if self._publishing:
            self._publishing.conclude(finished=succeeded)
        if self._lease:
            self._lease.release(finished=succeeded)
        others = self._coordinator
        if others and self.control.trainer == "succeeded" and not succeeded:
            missing = others.failed or others.others - others.done.keys()
            raise NodeFailedError(f"the trainer did not succeed on {name_nodes(missing)}")

    def _flush_checkpoints(
        self, committer: Committer, observer: Observer, *, succeeded: bool
    ) -> None:
        retry, others = self.control.retry, self._coordinator
        if others:
            retry("nodes", lambda: others.read_notes(pause=0))
        committer.drain(backfill=False)
        if succeeded:
            deadline = time.monotonic() + (math.inf if observer.settings.keep else BACKFILL_SECONDS)
            committer.drain(backfill=True, until=deadline)
            retry("store", lambda: self._gather_loose(committer, observer))
            origin = f"{self._writer.entry.generation}/node-0"
            retry("store", lambda: store_leftovers(self.station(observer), origin))
        elif committer.progress.unreadable:
            raise DiskError(committer.progress.unreadable)
        if succeeded and not (self._writer.entry.newest or observer.look().tree):
            where = observer.settings.path
            self.status.warn("NothingSaved", f"the trainer saved nothing in {where}; check it")
        committer.uploader.drop_draft()
        committer.collect_garbage()

    def _gather_loose(self, committer: Committer, observer: Observer) -> None:
        group, others = committer.uploader, self._coordinator
        notes = others.done.values() if others else ()
        if isinstance(group, GroupUploader) and any(note.has_files for note in notes):
            view = observer.look()
            owner_id, shares = group.gather_loose(view)
            committer.commit_loose(
                committer.loose.stage(view, {}, owner_id=owner_id, shares=shares)
            )
        if gathered := committer.loose.gather():
            committer.commit_loose(gathered)
