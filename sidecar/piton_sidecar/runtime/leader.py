"""Node 0, or the only node: it holds the lock and makes every commit."""

import math
import time
from typing import TYPE_CHECKING

from piton.config import Checkpoints
from piton.errors import DiskError, LockLostError, StoreError
from piton.run import Journal, Writer
from piton_sidecar.commit.committer import Committer
from piton_sidecar.commit.recognition import recognise
from piton_sidecar.group import shared_volumes
from piton_sidecar.group.coordinator import (
    NOTES_PAUSE,
    Coordinator,
    NodeFailedError,
    ReplacedError,
    name_nodes,
)
from piton_sidecar.group.messages import Messages
from piton_sidecar.layouts.candidates import TrainerState
from piton_sidecar.runtime.control import Control
from piton_sidecar.runtime.leader_requests import LeaderRequests
from piton_sidecar.runtime.lease import Lease, probe
from piton_sidecar.runtime.node import TICK, Node
from piton_sidecar.runtime.node_config import Session
from piton_sidecar.runtime.reports import Reports
from piton_sidecar.runtime.startup import Startup
from piton_sidecar.runtime.status import summary
from piton_sidecar.runtime.workers import Worker

if TYPE_CHECKING:
    from piton_sidecar.runtime.publishing import Publishing

BACKFILL_SECONDS = 30.0
"""With no `keep`, how long a finished job goes on storing the earlier saves that it had skipped."""


class OrphanSweep(Worker):
    """Deletes once what earlier writers left unfinished."""

    topic = "orphans"

    def __init__(self, control: Control, writer: Writer) -> None:
        super().__init__(control)
        self._writer = writer
        self._done = False

    def step(self, *, thorough: bool, final: bool) -> None:
        if self._done or self.control.hurried:
            return
        self._done = True
        try:
            self._writer.delete_orphans()
        except StoreError as error:
            message = (
                f"cannot delete what earlier writers left: {error}; `piton prune` deletes it once "
                "the store allows that"
            )
            self.control.status.warn("PruneFailed", message)


class Leader(Node):
    _lease: Lease | None = None
    _committer: Committer | None = None
    _requests: LeaderRequests | None = None
    _publishing: "Publishing | None" = None
    _finished = False
    """By this pod's sidecar, before it restarted."""

    def prepare(self) -> None:
        session = self.config.session()
        self.prepare_disk(started=session.started)
        journal = probe(self.control, self.store, self.config.job.storage)
        if session.started and (last := self.control.retry("store", journal.newest)):
            self._finished = (last.generation, last.state) == (session.generation, "finished")
            if self._finished:  # The other nodes are gone, and would answer no more rounds.
                self.status.update(last_checkpoint=summary(last.newest))
                return
        self._writer = writer = self._begin(journal, session).writer
        self.config.save_session(Session(writer.entry.generation, started=True))
        if settings := self.config.job.checkpoints:
            self._watch_checkpoints(settings)
        self.control.retry("store", writer.mark_ready)
        self.status.update(last_checkpoint=summary(writer.entry.newest))
        committer = self._committer
        self.workers += [OrphanSweep(self.control, writer)] if writer.entry.epoch > 1 else []
        self.start_workers(writer.entry.generation, lambda: bool(committer and committer.busy))

    def tick(self) -> None:
        if self._finished:
            self.control.sleep(TICK)
            return
        waiting, committer = self.waiters.take(), self._committer
        if self.tolerate_disk(lambda: self.control.retry("store", lambda: self._work(waiting))):
            return
        if waiting and not (committer and committer.expects_more()):
            self.waiters.answer()
        waiting |= bool(self._requests and self._requests.is_open)
        self.rest(0.05 if waiting else min(TICK, committer.due_in() if committer else TICK))

    def flush(self) -> None:
        if self._finished:
            return
        group, fault = self._coordinator, None
        if self.control.trainer == "succeeded":
            group.await_done(self.tick)
        if self._committer:
            try:
                self._flush_checkpoints(self._committer)
            except DiskError as error:  # The samples and logs are still worth storing.
                fault = error
        self.finish_workers()
        if fault:
            raise fault
        succeeded = self._trainer_state() == "succeeded"  # A node can fall silent in the flush.
        if self._publishing:
            self._publishing.conclude(finished=succeeded)
        if self._lease:
            self._lease.release(finished=succeeded)
        if self.control.trainer == "succeeded" and not succeeded:
            missing = group.failed or group.others - group.done
            raise NodeFailedError(
                f"the trainer did not succeed on {name_nodes(missing)}; see the log there"
            )

    def close(self) -> None:
        super().close()
        if self._lease:
            self._lease.abandon(lost=isinstance(self.control.error, LockLostError))

    def _begin(self, journal: Journal, session: Session) -> Lease:
        config, generation, dead_token = self.config, session.generation, self.config.dead_token
        nodes, rivals = config.job.nodes, set[str]()
        while True:
            self._lease = lease = Lease(
                self.control,
                journal,
                config.holder,
                generation=generation,
                nodes=nodes,
                dead_token=dead_token,
            )
            writer = lease.writer
            config.save_session(Session(writer.entry.generation, session.started))
            self._coordinator = Coordinator(self.control, writer, nodes, rivals)
            if session.started:
                return lease
            mirrored = map(config.local, config.mirrored_paths() if nodes > 1 else ())
            try:
                with shared_volumes.marked(mirrored, writer.entry.generation):
                    Startup(self, writer, self._coordinator).run()
            except ReplacedError:
                lease.stop_beating()
                generation, dead_token = None, config.holder.token
            else:
                return lease

    def _watch_checkpoints(self, settings: Checkpoints) -> None:
        writer, volume, directory = self._writer, self.volume, self.watch(settings)
        directory.trainer = self._trainer_state
        nodes = 1 if settings.shared else self.config.job.nodes
        self.control.retry("store", lambda: recognise(directory, writer, volume, nodes=nodes))
        self._committer = Committer(
            self.control, directory, self.transfer, writer, volume, self._coordinator
        )
        messages = Messages(writer.journal, writer.entry.generation)
        self._requests = requests = LeaderRequests(
            self.config, self.control, messages, directory, self._committer
        )
        self.control.retry("store", lambda: requests.advertise(Reports()))
        self.workers.append(requests)
        if settings.publish:
            from piton_sidecar.runtime.publishing import Publishing

            self._publishing = Publishing(self.control, writer, self.open(settings.publish.url))
            self._committer.commits.on_commit.append(self._publishing.wake)
            self.workers.append(self._publishing)

    def _trainer_state(self) -> TrainerState:
        """Of the whole group."""
        state, group = self.control.trainer, self._coordinator
        if state == "gone" and self._saved_on_sigterm():
            return "stopped"
        if state != "succeeded" or group.all_succeeded:
            return state
        return "gone" if group.failed or self.control.hurried else "running"

    def _saved_on_sigterm(self) -> bool:
        signalled_at, directory = self.control.handled_sigterm_at, self.directory
        last = directory.timeline.tracker.boundaries.last if directory else None
        known = self.control.exit_code is not None
        return bool(signalled_at and last and not known and last.began >= signalled_at)

    def _work(self, waiting: bool) -> bool:
        committer = self._committer
        eager = committer and committer.commits.rounds.expects_more()
        self._coordinator.read_notes(pause=0.5 if eager else NOTES_PAUSE)
        if waiting and self.directory:
            self.directory.look(fresh=True)
        backfill = not self.control.hurried
        if not (committer and self._requests):
            return False
        served = self._requests.is_served()
        worked = committer.advance(urgent=waiting or served, backfill=backfill)
        self._requests.settle(idle=served and not worked)
        return worked

    def _flush_checkpoints(self, committer: Committer) -> None:
        self.control.retry("nodes", lambda: self._coordinator.read_notes(pause=0))
        if self.control.handled_sigterm_at:  # The trainer's state depends on what it wrote last.
            committer.commits.directory.look(fresh=True)
        committer.drain()
        if self._requests:
            self._requests.settle(idle=True)
        if self._trainer_state() == "succeeded":
            settings = self.config.job.checkpoints
            patience = math.inf if settings and settings.keep else BACKFILL_SECONDS
            committer.drain(backfill=True, until=time.monotonic() + patience)
            committer.finish()
        committer.close()
