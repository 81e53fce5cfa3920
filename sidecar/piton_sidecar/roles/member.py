"""A node other than 0: it restores what node 0 names, and sends its share when asked."""

import time
from collections.abc import Callable
from contextlib import suppress

from piton.errors import (
    AlreadyExistsError,
    ConfigError,
    DamagedError,
    LockLostError,
    NotFoundError,
    PitonError,
)
from piton.run import Checkpoint, Entry, Liveness
from piton.run.entry import Start
from piton.run.restore import load_contents
from piton_sidecar.checkpoints.leftovers import store_leftovers
from piton_sidecar.checkpoints.restorer import Restorer, resume_path
from piton_sidecar.group.coordinator import NodeFailedError
from piton_sidecar.group.messages import Claim, Mailbox, Note, Restored
from piton_sidecar.group.sharer import Sharer
from piton_sidecar.roles.node import TICK, Node
from piton_sidecar.runtime.lease import probe
from piton_sidecar.runtime.state_dir import Waiters
from piton_sidecar.runtime.status import summary

IDLE_POLL = 1.05
"""With the time of the request itself, under one a second."""
BUSY_POLL = 0.3
LINGER_SECONDS = 15.0
"""After a failure, how long a node stays for rounds that node 0 may still begin."""


class _NewGenerationError(PitonError):
    pass


class Member(Node):
    _entry: Entry | None = None
    _sharer: Sharer | None = None
    _shared_path: str | None = None
    _damage: str | None = None
    _polled_at = 0.0
    _news_at = 0.0

    def start(self) -> None:
        session = self.config.session()
        self.prepare(started=session.started)
        self._journal = probe(self.control, self.store, self.config.job.storage)
        generation = session.generation if session.started else None
        while generation is None:
            with suppress(_NewGenerationError):
                generation = self._join()
        self.status.resolve("waiting")
        self.config.save_session(generation, started=True)
        self._generation = generation
        self._mail = Mailbox(self._journal, generation)
        settings = self.config.job.checkpoints
        if settings and not settings.shared:
            observer = self.observe(settings, self.load_ledger())
            observer.trainer = lambda: self.control.trainer
            self._sharer = Sharer(self.station(observer), self.config.rank, self._mail)
        self.start_workers(generation, lambda: bool(self._entry and _round_is_open(self._entry)))

    def run(self) -> None:
        control, waiters = self.control, Waiters(self.config.state_dir, self.workers)
        while control.trainer_running:
            waiting = waiters.take()
            entry = self._tick(fresh=waiting)
            if waiting and self._is_stored(entry):
                waiters.answer()
        self.status.update(phase="Flushing")
        if control.trainer == "succeeded":
            self._finish()
        else:
            self._leave()

    def close(self) -> None:
        super().close()
        if self._sharer:
            self._sharer.close()

    def _join(self) -> str:
        entry = self._await("to take the lock", self._is_my_launch)
        generation, mail = entry.generation, Mailbox(self._journal, entry.generation)
        nodes = entry.group.nodes if entry.group else 1
        if nodes != self.config.job.nodes:
            raise ConfigError(f"node 0 has {nodes} nodes and this one {self.config.job.nodes}")
        self._claim(mail, generation)
        restorer, chosen, start = None, None, None
        settings = self.config.job.checkpoints
        try:
            while not (entry.ready and start == _start_of(entry)):
                if (named := _start_of(entry)) and named != start:
                    if settings and not settings.shared and restorer is None:
                        restorer = self.restorer(self.observe(settings, None))
                    start, chosen = named, self._restore(mail, entry, named, restorer)
                else:
                    entry = self._await("to start the group", _later_than(entry), generation)
            if self._damage:  # A restarted sidecar can meet what its first restore did not.
                raise NodeFailedError(f"cannot restore what the others began from: {self._damage}")
            if start and restorer:
                self.install(restorer, start.kind, chosen, head="shared by nodes")
            elif start:
                self.announce_start(start.kind, chosen, self._shared_path)
        finally:
            if restorer:
                restorer.close()
        return generation

    def _is_my_launch(self, entry: Entry) -> bool:
        me, other = self.config.holder, entry.holder
        if me.job == other.job and (other.attempt_number or 0) > (me.attempt_number or 0):
            raise LockLostError(f"{self.store.url} belongs to a later attempt, {other.name}")
        return entry.state == "held" and (me.job, me.attempt) == (other.job, other.attempt)

    def _claim(self, mail: Mailbox, generation: str) -> None:
        holder, rank = self.config.holder, self.config.rank

        def claim() -> bool:
            try:
                mail.post_once(f"claims/{rank}", Claim(name=holder.name, token=holder.token))
            except AlreadyExistsError:
                note = Note(kind="rival", rank=rank, token=holder.token)
                mail.post(note.key, note)
                return False
            return True

        if not self.control.retry("nodes", claim):
            why = f"to begin anew: another process is node {rank} of this launch"
            self._await(why, lambda entry: False, generation)

    def _restore(
        self, mail: Mailbox, entry: Entry, start: Start, restorer: Restorer | None
    ) -> Checkpoint | None:
        self.status.resolve("waiting")
        self.status.update(phase="Restoring")

        def stage() -> tuple[Checkpoint | None, Restored]:
            try:
                return self._stage(entry, start, restorer), Restored()
            except (NotFoundError, DamagedError) as error:
                return None, Restored(damage=str(error)[:1000])

        chosen, report = self.control.retry("restore", stage)
        self._damage = report.damage
        key = f"restored/{start.number}/{self.config.rank}"
        self.control.retry("nodes", lambda: mail.post(key, report))
        return chosen

    def _stage(self, entry: Entry, start: Start, restorer: Restorer | None) -> Checkpoint | None:
        settings, chosen = self.config.job.checkpoints, None
        self._shared_path = None
        if settings and start.kind != "fresh":
            journal = self.init_journal(settings) if start.kind == "init" else None
            source = journal.newest() if journal else entry
            chosen = source.find(start.checkpoint) if source else None
            if source is None or chosen is None:
                raise NotFoundError(f"{start.checkpoint} has been pruned")
            transfer = self.transfer_for(journal.store) if journal else self.transfer
            if restorer:
                restorer.stage(transfer, source, chosen)
            else:
                contents = load_contents(transfer.store, source, chosen)
                self._shared_path = resume_path(settings.path, contents)
        if restorer:
            restorer.stage_loose(self._journal, entry)
        return chosen

    def _await(
        self, what: str, wanted: Callable[[Entry], bool], generation: str | None = None
    ) -> Entry:
        since = time.monotonic()
        while True:
            entry = self._poll()
            if entry and generation not in (None, entry.generation):
                raise _NewGenerationError
            if entry and wanted(entry):
                return entry
            if entry and generation and entry.state != "held" and self.control.patience:
                raise NodeFailedError(f"node 0 ({entry.holder.name}) gave up; see its log")
            waited = time.monotonic() - since
            if waited > 3:
                self.status.update(phase="WaitingForNodes")
                self.status.problem("waiting", "WaitingForNodes", f"waiting for node 0 {what}")
            self.control.sleep(BUSY_POLL if waited < 3 else IDLE_POLL)

    def _poll(self) -> Entry | None:
        later = self.control.retry("store", lambda: self._journal.after(self._entry))
        self._polled_at = time.monotonic()
        if later:
            self._entry, self._news_at = later, self._polled_at
            self.status.update(last_checkpoint=summary(later.newest))
        return self._entry

    def _tick(self, *, fresh: bool = False) -> Entry:
        entry, now = self._entry, time.monotonic()
        eager = entry and _round_is_open(entry) and now - self._news_at < 3
        if entry is None or now - self._polled_at >= (BUSY_POLL if eager else IDLE_POLL):
            entry = self._poll()
        if entry is None or entry.generation != self._generation:
            name = entry.holder.name if entry else "another writer"
            raise LockLostError(f"{self.store.url} was taken over by {name}")
        request = entry.group.round if entry.group and entry.state == "held" else None
        if (sharer := self._sharer) and (observer := self.observer):

            def work() -> bool:
                sharer.answer(request)
                sharer.report_late_files(observer.look(fresh=fresh))
                return False

            self.tolerate_disk(lambda: self.control.retry("shares", work))
        self.control.check()
        self.rest(min(TICK, max(0.0, self._polled_at + IDLE_POLL - time.monotonic())))
        return entry

    def _is_stored(self, entry: Entry) -> bool:
        """Whether node 0 has committed all that this node has saved."""
        if self.observer is None:
            return True
        ledger = self.observer.ledger
        held = ledger.units.get(ledger.newest_name or "")
        in_flight = held and held.own and entry.group and entry.group.round
        return not in_flight and all(save.older for save in self.observer.look().saves)

    def _report(self, note: Note) -> None:
        self.control.retry("nodes", lambda: self._mail.post(note.key, note))

    def _finish(self) -> None:
        """Only node 0's `finished` entry means success."""
        observer, sharer = self.observer, self._sharer
        self._tick(fresh=True)
        self.finish_workers()
        has_files = bool(observer and sharer and sharer.loose(observer.look()))
        self._report(Note(kind="done", rank=self.config.rank, has_files=has_files))
        liveness, checked_at = Liveness(self.store), time.monotonic()
        while (entry := self._tick()).state == "held":
            if self.control.hurried and self._is_deserted():
                break
            if self.control.patience and time.monotonic() - checked_at > entry.holder.lease / 2:
                checked_at = time.monotonic()
                if self.control.retry("store", lambda: liveness.observe(self._entry)) == "silent":
                    break
        if entry.state != "finished":
            raise NodeFailedError(f"node 0 ({entry.holder.name}) ended without finishing the run")
        if observer:
            origin = f"{self._generation}/node-{self.config.rank}"
            self.control.retry("store", lambda: store_leftovers(self.station(observer), origin))

    def _leave(self) -> None:
        self._tick(fresh=True)
        self._report(Note(kind="failed", rank=self.config.rank))
        self.finish_workers()
        self._news_at = time.monotonic()
        while self._tick().state == "held" and not self._is_deserted():
            pass

    def _is_deserted(self) -> bool:
        return time.monotonic() - self._news_at > LINGER_SECONDS


def _start_of(entry: Entry) -> Start | None:
    return entry.group.start if entry.group else None


def _round_is_open(entry: Entry) -> bool:
    return entry.group is not None and entry.group.round is not None


def _later_than(entry: Entry) -> Callable[[Entry], bool]:
    return lambda other: other.sequence > entry.sequence
