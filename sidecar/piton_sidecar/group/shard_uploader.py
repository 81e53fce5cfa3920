"""A node's answers to node 0's rounds."""

from contextlib import suppress
from dataclasses import dataclass

from piton.config import Layout
from piton.errors import ChangedError, DiskError, NotFoundError
from piton.run.entry import Round
from piton.run.manifest import Item
from piton.run.names import unescape
from piton.transfer import Stored, Transfer
from piton_sidecar.commit.directory import WatchedDirectory
from piton_sidecar.commit.folder import UploadFolder, counterpart
from piton_sidecar.commit.pins import Pins
from piton_sidecar.commit.plan import BY_THEMSELVES, WITH_A_SAVE, inner_target, record_of
from piton_sidecar.commit.volume import Versions, VolumeState, versions_of
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.group.messages import Messages, Note, Offer, Offered, Order, Share
from piton_sidecar.group.shares import LocalShares
from piton_sidecar.layouts import names
from piton_sidecar.runtime.status import StatusReporter

_REMEMBERED = 16


@dataclass
class _PendingOffer:
    request: Round
    own: Tree
    side: Tree
    pins: Pins


class ShardUploader:
    def __init__(
        self,
        directory: WatchedDirectory,
        transfer: Transfer,
        volume: VolumeState,
        status: StatusReporter,
        rank: int,
        messages: Messages,
    ) -> None:
        self._directory, self._transfer, self._volume = directory, transfer, volume
        self._status, self._rank, self._messages = status, rank, messages
        self._pending: _PendingOffer | None = None
        self._answered: Round | None = None
        self._offered: dict[str, tuple[str, Versions | None]] = {}
        self._earlier: dict[str, Stored] = {}
        self._sent: Tree = {}
        self._settled: Tree = {}
        """Side files of which node 0 has said that it needs them no more."""
        self._checked = -1

    @property
    def _shares(self) -> LocalShares:
        return LocalShares(self._directory.timeline.tracker, self._volume.is_foreign)

    def answer(self, request: Round | None) -> None:
        """After a StoreError, call it again."""
        if self._pending and (request is None or request.id != self._pending.request.id):
            self.close()
        if request is None or request == self._answered:
            return
        folder = f"rounds/{request.id}"
        if request.stage == "offer":
            self._messages.post(f"{folder}/offers/{self._rank}", self._offer(request))
        else:
            try:
                order = self._messages.read(f"{folder}/order", Order)
            except NotFoundError:  # The round is over, so it needed nothing of this node's.
                order = Order()
            self._obey(request, order)
            self.close()
        self._answered = request

    def report_late_files(self) -> None:
        timeline = self._directory.timeline
        if timeline.changes == self._checked or self._pending:
            return
        for name, (round_id, offered) in list(self._offered.items()):
            files = self._shares.of(name)
            if files and versions_of(files) != offered and not self._shares.flaw(files):
                self._post(Note(kind="late", rank=self._rank, after=round_id))
                del self._offered[name]
        self._checked = timeline.changes

    def has_side_files(self) -> bool:
        return bool(self._unsettled(self._shares.side()))

    def unshared(self) -> Tree:
        """What this node has saved since the last save of which it gave a share."""
        shared = {p: v for share in self._volume.shares.values() for p, v in share.items()}
        found: Tree = {}
        for save in reversed(self._directory.timeline.tracker.saves):
            files = {p: s for part in save.parts.values() for p, s in part.files.items()}
            versions, tree = versions_of(files), self._directory.timeline.tree
            new = {p: tree[p] for p in files if p in tree and shared.get(p) != versions[p]}
            found |= {p: s for p, s in new.items() if not self._volume.is_foreign(p, s)}
            if len(new) < len(files):
                break
        return {
            p: s for p, s in found.items() if not self._was_sent(p, s) and p not in self._settled
        }

    def close(self) -> None:
        if self._pending:
            self._pending.pins.release()
        self._pending, self._checked = None, -1

    def _post(self, note: Note) -> None:
        self._messages.post(note.key, note)

    def _offer(self, request: Round) -> Offer:
        self.close()
        directory, name = self._directory, request.name and unescape(request.name)
        if not directory.settings.layout.rules and directory.timeline.layout != request.layout:
            fields = directory.settings.layout.model_dump() | {"preset": request.layout}
            directory.restart(layout=Layout.model_validate(fields))
        directory.look(fresh=True)
        own = self._storable(self._shares.of(name)) if name else {}
        if name and not own and directory.timeline.is_held:
            return Offer(problem="its trainer has not ended the save")
        if name and not request.leftovers and (problem := self._problem(name, request.id, own)):
            return Offer(problem=problem)
        side, has_more = self._side_files(request, own)
        pins = Pins(directory.root, directory.work_dir)
        self._pending = _PendingOffer(request, own, side, pins)
        try:
            pins.pin({path: stat for path, stat in own.items() if stat.kind == "file"})
        except (ChangedError, DiskError) as error:
            return Offer(problem=str(error))
        before, now = self._volume.shares.get(name or "", {}), versions_of(own)
        return Offer(
            files=tuple(Offered.of(*each) for each in own.items()),
            side=tuple(Offered.of(*each) for each in side.items()),
            reused=any(before[path] != now[path] for path in before.keys() & now.keys()),
            has_files=has_more,
            has_leftovers=bool(self.unshared().keys() - own.keys() - side.keys()),
        )

    def _problem(self, name: str, round_id: str, own: Tree) -> str | None:
        flaw, recent = self._shares.flaw(own), list(self._offered.items())[-_REMEMBERED:]
        self._offered = dict([*recent, (name, (round_id, None if flaw else versions_of(own)))])
        if self._volume.shares.get(name, {}).keys() - own.keys():
            return "its share has been deleted"
        # With no earlier save to go by, node 0 would take this node for one that never writes.
        if not own and (later := self._shares.later_than(name)):
            return f"it has a share of {later}, but none of this one"
        return flaw

    def _side_files(self, request: Round, own: Tree) -> tuple[Tree, bool]:
        """The smallest ones that fit this round, and whether there are more."""
        files = self._unsettled(self._shares.side())
        if request.leftovers:
            files |= self.unshared()
        elif not (request.name or request.final):
            # A file that is overwritten may be the beginning of the next save.
            known = self._settled.keys() | self._volume.foreign.keys()
            files = {path: stat for path, stat in files.items() if path not in known}
        files = self._storable({path: stat for path, stat in files.items() if path not in own})
        size, count, _ = WITH_A_SAVE if request.name else BY_THEMSELVES
        chosen: Tree = {}
        for path, stat in sorted(files.items(), key=lambda item: (item[1].size, item[0])):
            is_state = names.is_state(path, stat) and names.meaning(path) == "model"
            if request.final or is_state or self._was_sent(path, stat):
                chosen[path] = stat
            elif count > 0 and (stat.size <= size or (not request.name and size > 0)):
                chosen[path], size, count = stat, size - stat.size, count - 1
        return chosen, len(chosen) < len(files)

    def _was_sent(self, path: str, stat: FileStat) -> bool:
        return path in self._sent and self._sent[path].version == stat.version

    def _unsettled(self, files: Tree) -> Tree:
        on_disk = self._directory.timeline.tracker.directory
        return {
            path: stat
            for path, stat in files.items()
            if not (path in self._settled and on_disk.has(path, self._settled[path]))
            and not on_disk.contents(path).flaw
        }

    def _storable(self, files: Tree) -> Tree:
        root, found = self._directory.settings.path, {}
        for path, stat in files.items():
            target = stat.target and inner_target(path, stat.target, root)
            if stat.target and not target:
                message = f"the link {path} leads out of {root} and is not stored"
                self._status.warn("LinkNotStored", f"{message}; copy its target in")
            else:
                found[path] = stat._replace(target=target) if target else stat
        return found

    def _obey(self, request: Round, order: Order) -> None:
        pending, skipped = self._pending, set(map(unescape, order.skip.get(self._rank, ())))
        share = Share(problem="its sidecar restarted")
        if pending and self._rank in order.senders:
            try:
                share = self._send(pending, skipped)
            except (ChangedError, DiskError) as error:
                share = Share(problem=str(error))
        if self._rank in order.senders:
            self._messages.post(f"rounds/{request.id}/shares/{self._rank}", share)
            if share.problem:
                return
        if pending:
            self._settled |= {path: pending.side[path] for path in skipped & pending.side.keys()}
            if request.name and pending.own:
                self._volume.note_share(unescape(request.name), versions_of(pending.own))

    def _send(self, pending: _PendingOffer, skipped: set[str]) -> Share:
        pins, transfer = pending.pins, self._transfer
        own = {path: stat for path, stat in pending.own.items() if path not in skipped}
        side: Tree = {}
        for path, stat in pending.side.items():
            with suppress(ChangedError):  # The next round takes it.
                if path not in skipped:
                    pins.pin({path: stat} if stat.kind == "file" else {})
                    side[path] = stat
        saved = UploadFolder("checkpoints", pending.request.id)
        beside = UploadFolder("files", pending.request.id)
        for folder, files in ((saved, own), (beside, side)):
            versions = {path: stat.version for path, stat in files.items() if stat.kind == "file"}
            folder.send(transfer, pins, versions, lambda path: self._earlier.get(counterpart(path)))
        self._earlier = {counterpart(p): each for p, each in saved.sent.items()} or self._earlier
        self._sent |= side
        sent = saved.sent | beside.sent
        records = (record_of(p, stat, sent.get(p), self._rank) for p, stat in (own | side).items())
        return Share(files=tuple(map(Item.of, records)))
