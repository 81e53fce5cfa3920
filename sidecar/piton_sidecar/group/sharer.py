"""A node's answers to node 0's rounds."""

from dataclasses import dataclass

from piton.config import Layout
from piton.errors import ChangedError, DiskError, NotFoundError
from piton.run.entry import Round
from piton.run.manifest import Item
from piton.run.names import unescape
from piton_sidecar.checkpoints.draft import Draft, Earlier, records_of, sources_of
from piton_sidecar.checkpoints.ledger import Held
from piton_sidecar.checkpoints.loose import storable_now
from piton_sidecar.checkpoints.observer import View
from piton_sidecar.checkpoints.pins import Pins
from piton_sidecar.checkpoints.saves import mtimes
from piton_sidecar.checkpoints.station import Station
from piton_sidecar.disk.tree import Tree
from piton_sidecar.group.messages import Mailbox, Note, Offer, Offered, Plan, Share
from piton_sidecar.layouts import names, share


@dataclass
class _Open:
    """A round in which this process has made an offer."""

    request: Round
    entries: Tree
    pins: Pins | None


class Sharer:
    def __init__(self, station: Station, rank: int, mail: Mailbox) -> None:
        self._station, self._observer = station, station.observer
        self._rank, self._mail = rank, mail
        self._earlier = Earlier()
        self._open: _Open | None = None
        self._answered: Round | None = None
        self._offered: dict[str, tuple[str, object]] = {}
        self._checked: View | None = None

    def answer(self, request: Round | None) -> None:
        """After a StoreError, call it again."""
        if self._open and (request is None or request.id != self._open.request.id):
            self.close()
        if request is None or request == self._answered:
            return
        folder = f"rounds/{request.id}"
        if request.stage == "offer":
            self._mail.post(f"{folder}/offers/{self._rank}", self._offer(request))
        else:
            try:
                plan = self._mail.read(f"{folder}/plan", Plan)
            except NotFoundError:  # The round is over.
                plan = Plan()
            if self._rank in plan.skip:
                self._mail.post(f"{folder}/shares/{self._rank}", self._share(request, plan))
            else:
                self._note_shared(request)
            self.close()
        self._answered = request

    def report_late_files(self, view: View) -> None:
        if view is self._checked or self._open:
            return
        for name, (round_id, offered) in list(self._offered.items()):
            entries = self._entries(view, name)
            if entries and _versions(entries) != offered and not self._flaw(entries):
                note = Note(kind="late", rank=self._rank, after=round_id)
                self._mail.post(note.key, note)
                del self._offered[name]
        while len(self._offered) > 16:
            del self._offered[next(iter(self._offered))]
        self._checked = view

    def loose(self, view: View) -> Tree:
        entries = storable_now(self._observer, view)
        return {path: entry for path, entry in entries.items() if entry.kind != "dir"}

    def close(self) -> None:
        if self._open and self._open.pins:
            self._open.pins.release()
        self._open, self._checked = None, None

    def _offer(self, request: Round) -> Offer:
        self.close()
        observer = self._observer
        if observer.settings.layout.rules is None:
            observer.layout = Layout.model_validate({"preset": request.layout})
        view = observer.look(fresh=True)
        if request.name is None:
            entries = self.loose(view)
        else:
            name = unescape(request.name)
            entries = self._entries(view, name)
            flaw = self._flaw(entries)
            self._offered[name] = request.id, None if flaw else _versions(entries)
            if refusal := self._refusal(name, entries) or (flaw and Offer(problem=flaw)):
                return refusal
            # With no earlier save to go by, node 0 would take this node for one that never writes.
            if not entries and (later := self._later_share(view, name)):
                return Offer(problem=f"it has a share of {later}, but none of this one")
        try:
            pins = self._station.pin(entries) if entries else None
        except (ChangedError, DiskError) as error:
            return Offer(problem=str(error))
        entries = self._station.storable(entries)
        self._open = _Open(request, entries, pins)
        files = [path for path, entry in entries.items() if entry.kind == "file"]
        return Offer(
            files=tuple(Offered.of(path, entry) for path, entry in entries.items()),
            quiet_seconds=min([1e6, *map(observer.evidence.quiet_seconds, files)]),
        )

    def _refusal(self, name: str, entries: Tree) -> Offer | None:
        ledger = self._observer.ledger
        if name not in ledger.shared_names:
            return None
        held = ledger.units.get(name)
        before, now = _versions(held.entries if held else {}), _versions(entries)
        if any(before[path] != now[path] for path in before.keys() & now.keys()):
            return Offer(reused=True)
        if not before.keys() <= now.keys() or not (held or now):
            return Offer(problem="its share has been deleted")
        return None if held else Offer(reused=True)

    def _later_share(self, view: View, name: str) -> str | None:
        """A later save of the same series, for which this one may have been rotated away."""
        number = names.number_in(names.base(name))
        for unit in reversed(view.survey.units):
            other = names.number_in(names.base(unit.name))
            alike = names.template(unit.name) == names.template(name)
            if alike and number and other and other > number and self._entries(view, unit.name):
                return unit.name
        return None

    def _share(self, request: Round, plan: Plan) -> Share:
        if self._open is None or self._open.pins is None:
            return Share(problem="its sidecar restarted")
        pins, skip = self._open.pins, set(map(unescape, plan.skip[self._rank]))
        entries = {path: each for path, each in self._open.entries.items() if path not in skip}
        name = unescape(request.name or "")
        draft = Draft("checkpoints" if request.name else "files", request.id, name)
        try:
            sources = sources_of(pins, entries)
            draft.send(self._station.transfer, pins, sources, self._earlier.of(draft))
        except (ChangedError, DiskError) as error:
            return Share(problem=str(error))
        self._earlier.learn(draft.name, draft.sent)
        self._note_shared(request)
        return Share(files=tuple(map(Item.of, records_of(entries, draft.sent, node=self._rank))))

    def _note_shared(self, request: Round) -> None:
        if self._open is None or self._open.pins is None:
            return
        ledger, entries = self._observer.ledger, self._open.pins.release()
        # Alone on this disk, a share may look like files outside any checkpoint.
        ledger.loose |= entries
        if request.name is not None:
            name = unescape(request.name)
            ledger.units[name] = Held(entries, request.id, own=True)
            if name not in ledger.shared_names:
                ledger.shared_names.append(name)
            if max(mtimes(entries)) >= ledger.newest_ns:
                ledger.newest_name, ledger.newest_ns = name, max(mtimes(entries))
        self._observer.ledger_changed()

    def _entries(self, view: View, name: str) -> Tree:
        """What this node saved under the name. What it restored is not its to offer."""
        observer = self._observer
        paths = share(view.tree, observer.settings.layout, observer.layout.preset, name)
        entries = {
            path: view.tree[path]
            for path in paths
            if not observer.ledger.was_restored(path, view.tree[path])
        }
        return entries if _versions(entries) else {}

    def _flaw(self, entries: Tree) -> str | None:
        for path, entry in entries.items():
            if entry.kind == "file" and (flaw := self._observer.evidence.flaw(path)):
                return f"{path}: {flaw}"
        return None


def _versions(entries: Tree) -> dict[str, object]:
    return {path: entry.version for path, entry in entries.items() if entry.kind != "dir"}
