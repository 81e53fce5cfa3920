"""Node 0 gathers a checkpoint from all nodes: they offer, it judges the union, they send."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from piton.run import FileRecord, Writer
from piton.run.entry import Round
from piton.run.names import escape
from piton_sidecar.checkpoints.draft import Draft, sources_of
from piton_sidecar.checkpoints.observer import View
from piton_sidecar.checkpoints.pins import Pins
from piton_sidecar.checkpoints.saves import Save, compare, mtimes
from piton_sidecar.checkpoints.station import Station
from piton_sidecar.checkpoints.uploader import NotYetError, Uploaded, Uploader
from piton_sidecar.disk.tree import Tree
from piton_sidecar.group.coordinator import Coordinator
from piton_sidecar.group.messages import Offer
from piton_sidecar.group.union import ShareLostError, Union, UnionEvidence, accept, unite
from piton_sidecar.layouts import names, survey
from piton_sidecar.layouts.model import Unit

RETRY_SECONDS = 15.0
"""A node says when it has more. This covers one whose sidecar restarted and forgot."""
SHARE_TRIES = 8


class ReusedNameError(NotYetError):
    reason = "NameReused"


@dataclass(frozen=True)
class _Failure:
    situation: object
    time: float
    retry_at: float
    tries: int


class GroupUploader(Uploader):
    def __init__(self, station: Station, writer: Writer, coordinator: Coordinator) -> None:
        super().__init__(station, writer)
        self._coordinator = coordinator
        self._failures: dict[str, _Failure] = {}
        self._last_rounds: dict[str, str] = {}
        self._recheck_in: float | None = None

    def is_ready(self, save: Save, view: View) -> bool:
        """Only the union can be complete. This says whether to ask for it."""
        held = self._observer.ledger.units.get(save.name)
        if save.change == "grown" and held and not held.own:
            return False  # The other nodes have nothing of a restored one to offer.
        failure = self._standing_failure(save, view)
        if failure and time.monotonic() < failure.retry_at:
            return False
        return not save.unit.problems or save.unit.lacks_only_shares

    def expects_more(self) -> bool:
        return any(time.monotonic() - each.time < 10 for each in self._failures.values())

    def retry_in(self) -> float:
        now = time.monotonic()
        due = [each.retry_at - now for each in self._failures.values() if each.retry_at > now]
        return min(due, default=math.inf)

    def upload_early(self, save: Save) -> bool:
        return False

    def reopen(self, round_id: str) -> None:
        """A node has more than it answered in that round."""
        for name in [name for name, last in self._last_rounds.items() if last == round_id]:
            self._failures.pop(name, None)
            if held := self._observer.ledger.units.get(name):
                held.reopened = True
                self._observer.ledger_changed()

    def upload(self, save: Save, view: View, pins: Pins) -> Uploaded:
        here = {unit.name for unit in view.survey.units}
        self._failures = {name: each for name, each in self._failures.items() if name in here}
        self._last_rounds = {name: each for name, each in self._last_rounds.items() if name in here}
        draft = Draft("checkpoints", self._writer.new_id(save.name), save.name)
        request = Round(
            id=draft.id, name=escape(save.name), layout=view.survey.layout, stage="offer"
        )
        self._last_rounds[save.name], self._recheck_in = draft.id, None
        try:
            uploaded = self._run_round(request, draft, save, view, pins)
        except BaseException as error:
            self._writer.discard(draft.id)
            if isinstance(error, NotYetError):
                self._note_failure(save, view, error)
                self._coordinator.end_round(request, failed=True)
            raise
        self._coordinator.end_round(request, failed=False)
        self._failures.pop(save.name, None)
        self._status.resolve("shares")
        return uploaded

    def gather_loose(self, view: View) -> tuple[str, list[FileRecord]]:
        """The other nodes' files outside checkpoints, stored under a new id."""
        request = Round(id=self._writer.new_id("files"), layout=view.survey.layout, stage="offer")
        ledger = self._observer.ledger
        others = {path for path, entry in ledger.loose.items() if entry.node}
        union = unite(view.tree.keys() - others, self._coordinator.ask(request))
        self._coordinator.order(request, union.plan)
        records = accept(union, self._coordinator.receive(request, union.senders))
        self._coordinator.end_round(request, failed=False)
        return request.id, records

    def _run_round(
        self, request: Round, draft: Draft, save: Save, view: View, pins: Pins
    ) -> Uploaded:
        ledger = self._observer.ledger
        # Another node's restored file, under a name that is saved again, is of the old save.
        stale = {
            path
            for path, entry in save.entries.items()
            if ledger.was_restored(path, entry) and ledger.restored[path].node
        }
        own = {path: entry for path, entry in save.entries.items() if path not in stale}
        tree = {path: entry for path, entry in view.tree.items() if path not in stale}
        offers = self._coordinator.ask(request)
        union = unite(tree, offers)
        self._refuse_reuse(save, view, union, offers)
        unit = self._judge(save, view, tree | union.remote, offers)
        if union.has_files:
            self._refuse_rewritten(save.name, own)
        if union.senders:
            self._coordinator.order(request, union.plan)
        self._send(draft, pins, sources_of(pins, own, unit.pointers))
        shares = accept(union, self._coordinator.receive(request, union.senders))
        return self._list(draft, unit, own, shares)

    def _judge(self, save: Save, view: View, tree: Tree, offers: Mapping[int, Offer]) -> Unit:
        evidence = UnionEvidence(self._observer.evidence, tree, offers)
        units = survey(evidence, self._observer.layout, view.context).units
        unit = next((each for each in units if each.name == save.name), None)
        if unit is None:
            raise NotYetError("the nodes' files do not make one checkpoint")
        if unit.problems:
            self._recheck_in = unit.recheck_in
            raise NotYetError("; ".join(unit.problems[:3]))
        return unit

    def _refuse_reuse(
        self, save: Save, view: View, union: Union, offers: Mapping[int, Offer]
    ) -> None:
        """Shares are matched by name alone, so two saves of one name could be mixed."""
        ledger = self._observer.ledger
        held = ledger.units.get(save.name)
        rewritten = held is not None and compare(save.entries, held.entries) == "changed"
        reused = (
            any(offer.reused for offer in offers.values())
            or (save.name in ledger.shared_names and (held is None or rewritten))
            or (union.has_files and held is not None and held.own and rewritten)
        )
        # A name without a number is saved again and again; only its last save is certain.
        unnumbered = not any(char.isdigit() for char in save.name)
        if reused or (union.has_files and unnumbered and view.context.trainer != "succeeded"):
            raise ReusedNameError(
                "several nodes save it under a name that is used again, so their files may be "
                "of different saves; put the step in the name"
            )

    def _refuse_rewritten(self, name: str, own: Tree) -> None:
        """The pins hold this node's files as they were, but the others may offer a new save."""
        now, ended = self._observer.look(fresh=True), max(mtimes(own))
        # One that is gone may have been saved again first.
        replaced = any(p not in now.tree or now.tree[p].version != own[p].version for p in own)
        under_way = now.context.trainer != "succeeded" and any(
            path.startswith(f"{name}/")
            and entry.mtime_ns > ended
            and names.matches(names.base(path), names.TEMPORARY)
            for path, entry in now.tree.items()
        )
        if replaced or under_way:
            raise NotYetError("it was deleted or saved again while the nodes answered")

    def _standing_failure(self, save: Save, view: View) -> _Failure | None:
        failure = self._failures.get(save.name)
        return failure if failure and failure.situation == _situation(save, view) else None

    def _note_failure(self, save: Save, view: View, error: NotYetError) -> None:
        now, old = time.monotonic(), self._standing_failure(save, view)
        lasting = view.context.trainer != "running" or save.older
        delay = math.inf if lasting else self._recheck_in or RETRY_SECONDS
        since, tries = (old.time, old.tries + 1) if old else (now, 1)
        if isinstance(error, ShareLostError) and tries < SHARE_TRIES:
            delay = 0.0  # In the last flush, nothing else would bring another round.
        self._failures[save.name] = _Failure(_situation(save, view), since, now + delay, tries)
        message = f"{save.name} is not stored: {error}"
        if isinstance(error, ReusedNameError):
            self._status.warn(error.reason, message)
        elif not save.older and (lasting or now - since > 5):
            self._status.problem("shares", "WaitingForNodes", message)


def _situation(save: Save, view: View) -> object:
    """All on this disk that can change the verdict."""
    pointers = {path: view.tree[path].version for path in view.survey.pointers if path in view.tree}
    later = () if save.older else (view.survey.units[-1].name, pointers)
    return (
        {path: entry.version for path, entry in save.entries.items()},
        later,
        view.context.trainer,
    )
