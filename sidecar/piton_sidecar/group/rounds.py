"""Node 0 gathers a save from all nodes: they offer, it judges the union, and they send.

A single node is a group of one, in which no round is ever needed.
"""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from piton.run import FileRecord
from piton.run.entry import Round
from piton.run.names import escape
from piton_sidecar.commit.directory import NotYetError, WatchedDirectory
from piton_sidecar.commit.plan import CommitPlan
from piton_sidecar.commit.volume import VolumeState
from piton_sidecar.group.coordinator import Coordinator
from piton_sidecar.group.messages import Offer
from piton_sidecar.group.union import (
    ReusedNameError,
    RoundFailedError,
    ShareLostError,
    Union,
    accept,
    unite,
)
from piton_sidecar.layouts.candidates import Candidate
from piton_sidecar.layouts.saves import Save
from piton_sidecar.runtime.status import StatusReporter

RETRY_SECONDS = 15.0
"""A node says when it has more. This covers one whose sidecar restarted and forgot."""
SHARE_TRIES = 8
_REMEMBERED = 16


@dataclass
class OpenRound:
    """The other nodes' part in one commit."""

    directory: WatchedDirectory
    coordinator: Coordinator
    volume: VolumeState
    plan: CommitPlan
    save: Save | None
    candidate: Candidate | None
    """This node's share. None asks for side files alone."""
    confirmed: bool
    request: Round | None = None
    offers: Mapping[int, Offer] = field(default_factory=dict)
    union: Union | None = None

    def order(self, owner_id: str) -> None:
        ended = self.directory.timeline.trainer == "succeeded"
        self.request = Round(
            id=owner_id,
            name=self.candidate and escape(self.candidate.name),
            layout=self.directory.timeline.layout,
            stage="offer",
            final=ended,
            leftovers=ended and not self.confirmed,
        )
        self.offers = offers = self.coordinator.ask(self.request)
        self.union = union = unite(self._is_local, self.plan.before, offers)
        if self.save and self.candidate and self.confirmed:
            self._refuse_reuse(self.save, union, offers)
            timeline = self.directory.timeline
            if problems := timeline.problems_with_shares(self.save, self.candidate, union.written):
                raise RoundFailedError("; ".join(each.text for each in problems[:3]))
            if union.contributors:
                self._refuse_rewritten(self.save, self.candidate)
        if union.senders or union.skipped:
            self.coordinator.order(self.request, union.order())

    def receive(self) -> tuple[list[FileRecord], list[FileRecord]]:
        if not (self.request and self.union):
            return [], []
        records = accept(self.union, self.coordinator.receive(self.request, self.union.senders))
        if self.candidate and self.confirmed:
            self.directory.timeline.learn_shares(self.candidate, self.union.written)
            if self.union.contributors:
                self.volume.note_share(self.candidate.name, {})
        return records

    def _is_local(self, path: str) -> bool:
        stat = self.directory.timeline.tree.get(path)
        return stat is not None and not self.volume.is_foreign(path, stat)

    def _refuse_reuse(self, save: Save, union: Union, offers: Mapping[int, Offer]) -> None:
        """Shares are matched by name alone, so two saves of one name could be mixed."""
        earlier, timeline = save.rewrites, self.directory.timeline
        written_here = earlier and not all(
            self.volume.is_foreign(*each) for each in earlier.state().items()
        )
        # A name without a number is saved again and again, and only its last save is certain.
        unnumbered = not any(map(str.isdigit, save.name)) and timeline.trainer != "succeeded"
        if (
            any(offers[rank].reused for rank in union.contributors)
            or (save.name in self.volume.shares and written_here and not save.stored)
            or (
                union.contributors and (unnumbered or (written_here and earlier and earlier.stored))
            )
        ):
            raise ReusedNameError(
                "several nodes save it under a name that is used again, so their files may be "
                "of different saves; put the step in the name"
            )

    def _refuse_rewritten(self, save: Save, candidate: Candidate) -> None:
        """The pins hold this node's files as they were, but the others may offer a new save."""
        timeline = self.directory.look(fresh=True)
        tracker, inside = timeline.tracker, f"{candidate.name}/"
        under_way = timeline.trainer != "succeeded" and any(
            path.startswith(inside) and timeline.tree[path].mtime_ns / 1e9 > save.ended
            for path in tracker.unstored["temporary"]
        )
        # One that is gone may have been saved again first.
        if under_way or not all(tracker.directory.has(*each) for each in candidate.state.items()):
            raise RoundFailedError("it was deleted or saved again while the nodes answered")


@dataclass(frozen=True)
class _Failure:
    situation: object
    time: float
    retry_at: float
    tries: int


class Rounds:
    """When to ask the other nodes, and when to ask again."""

    def __init__(
        self,
        directory: WatchedDirectory,
        coordinator: Coordinator,
        volume: VolumeState,
        status: StatusReporter,
    ) -> None:
        self._directory, self._coordinator = directory, coordinator
        self._volume, self._status = volume, status
        self._failures: dict[Save | None, _Failure] = {}
        self._asked: dict[str, Save] = {}
        self.others = set() if directory.settings.shared else coordinator.others
        self.reopened: set[Save] = set()
        """Stored saves of which another node has more by now."""
        coordinator.on_late = self._reopen

    @property
    def others_have_files(self) -> bool:
        """Side files, which no round has taken yet."""
        group, ended = self._coordinator, self._directory.timeline.trainer == "succeeded"
        return bool(self.others and (group.with_files or (ended and group.ended_with_files)))

    @property
    def has_leftovers(self) -> bool:
        """Whether another node ended with files of a save that no round has taken."""
        return bool(self.others and self._coordinator.with_leftovers)

    def may_ask(self, save: Save | None) -> bool:
        failure = self._standing_failure(save)
        return failure is None or time.monotonic() >= failure.retry_at

    def expects_more(self) -> bool:
        return any(time.monotonic() - each.time < 10 for each in self._failures.values())

    @contextmanager
    def round(
        self, plan: CommitPlan, save: Save | None, *, confirmed: bool
    ) -> Iterator[OpenRound | None]:
        """None if the other nodes have no part in this commit."""
        candidate = None if plan.same_save else plan.snapshot.candidate
        if not (self.others and (candidate or self.others_have_files or not confirmed)):
            yield None
            return
        if candidate:
            candidate = self._without_stale_shares(plan, candidate)
        coordinator = self._coordinator
        opened = OpenRound(
            self._directory, coordinator, self._volume, plan, save, candidate, confirmed
        )
        try:
            yield opened
        except BaseException as error:
            if isinstance(error, NotYetError):
                self._end(opened, failed=True)
            if isinstance(error, RoundFailedError):
                self._note_failure(save, error)
            raise
        self._end(opened, failed=False)
        for rank, offer in opened.offers.items():
            coordinator.note_remains(rank, offer)
        if opened.request and opened.request.final:
            coordinator.ended_with_files.clear()
        if candidate and confirmed:
            self.reopened -= {save}
            self._failures.pop(save, None)
            self._status.resolve("shares")

    def _without_stale_shares(self, plan: CommitPlan, candidate: Candidate) -> Candidate:
        """Another node's restored file, under a name that is saved again, is of the old save."""
        stale = {
            path
            for path, file in plan.stored_own.items()
            if file.node and self._volume.is_foreign(path, plan.send_own[path])
        }
        for path in stale:
            del plan.send_own[path]
        return replace(
            candidate, files={p: s for p, s in candidate.files.items() if p not in stale}
        )

    def _end(self, opened: OpenRound, *, failed: bool) -> None:
        if opened.request:
            if opened.save and opened.candidate:
                recent = list(self._asked.items())[-_REMEMBERED:]
                self._asked = dict([*recent, (opened.request.id, opened.save)])
            self._coordinator.end_round(opened.request, failed=failed)

    def _reopen(self, round_id: str) -> None:
        if save := self._asked.get(round_id):
            self._failures.pop(save, None)
            self.reopened.update([save] if save.stored else ())

    def _situation(self, save: Save | None) -> object:
        """All on this disk that can change the verdict."""
        trainer = self._directory.timeline.trainer
        if not (save and save.complete):
            return trainer
        versions = {path: stat.version for path, stat in save.complete.files.items()}
        ended = save.moved_on, save.announced, bool(save.successor and save.successor.moved_on)
        return trainer, versions, ended

    def _standing_failure(self, save: Save | None) -> _Failure | None:
        failure = self._failures.get(save)
        return failure if failure and failure.situation == self._situation(save) else None

    def _note_failure(self, save: Save | None, error: RoundFailedError) -> None:
        timeline, now = self._directory.timeline, time.monotonic()
        old, is_older = self._standing_failure(save), save not in timeline.unstored()[:1]
        lasting = timeline.trainer != "running" or is_older
        since, tries = (old.time, old.tries + 1) if old else (now, 1)
        delay = math.inf if lasting else RETRY_SECONDS
        if isinstance(error, ShareLostError) and tries < SHARE_TRIES:
            delay = 0.0  # In the last flush, nothing else would bring another round.
        elif save and save.stored:
            self.reopened.discard(save)
            delay = RETRY_SECONDS
        self._failures = dict(list(self._failures.items())[-_REMEMBERED:])
        self._failures[save] = _Failure(self._situation(save), since, now + delay, tries)
        message = f"{save.title if save else 'a side file'} is not stored: {error}"
        if isinstance(error, ReusedNameError):
            self._status.warn(error.reason, message)
        elif not is_older and (lasting or now - since > 5 or len(timeline.unstored()) > 2):
            self._status.problem("shares", "WaitingForNodes", message)
