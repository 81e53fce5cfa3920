"""One checkpoint as all the nodes' disks hold it together."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from piton.run import FileRecord
from piton.run.names import escape
from piton_sidecar.checkpoints.uploader import NotYetError
from piton_sidecar.disk.tree import Tree
from piton_sidecar.group.messages import Offer, Plan, Share
from piton_sidecar.layouts.model import Contents, Evidence, Past, T


class ShareLostError(NotYetError):
    """A node had its share and did not deliver it, so another round may well succeed."""


@dataclass(frozen=True)
class Union:
    remote: Tree
    """What the other nodes add. `Entry.node` is the rank that sends it."""
    plan: Plan

    @property
    def senders(self) -> set[int]:
        return set(self.plan.skip)

    @property
    def has_files(self) -> bool:
        return any(entry.kind != "dir" for entry in self.remote.values())


def unite(own: Collection[str], offers: Mapping[int, Offer]) -> Union:
    """Where two nodes have one path, the lowest rank wins."""
    remote: Tree = {}
    skip: dict[int, list[str]] = {}
    for rank, offer in sorted(offers.items()):
        if offer.problem:
            raise NotYetError(f"node {rank}: {offer.problem}")
        for path, entry in (each.entry(rank) for each in offer.files):
            if path in own or path in remote:
                skip.setdefault(rank, []).append(escape(path))
            else:
                remote[path] = entry
    senders = {entry.node for entry in remote.values()}
    return Union(remote, Plan(skip={rank: tuple(skip.get(rank, ())) for rank in senders}))


def accept(union: Union, shares: Mapping[int, Share]) -> list[FileRecord]:
    """The shares' files, if they are exactly those that were judged complete."""
    records = []
    for rank, share in shares.items():
        if share.problem:
            raise ShareLostError(f"node {rank}: {share.problem}")
        records += [item.record() for item in share.files]
    sent = {(file.path, file.node, file.size, file.mtime_ns) for file in records}
    if sent != {(path, e.node, e.size, e.mtime_ns) for path, e in union.remote.items()}:
        raise ShareLostError("a node sent other files than it had offered")
    return records


class UnionEvidence:
    """Node 0's disk as it was when it asked, with what the others answered after that."""

    def __init__(self, local: Evidence, tree: Tree, offers: Mapping[int, Offer]) -> None:
        self._local = local
        self._offers = offers
        self.tree = tree

    def parse(self, path: str, parser: Callable[[bytes], T]) -> T | None:
        return None if self._offer(path) else self._local.parse(path, parser)

    def contents(self, path: str) -> Contents:
        return Contents() if self._offer(path) else self._local.contents(path)

    def flaw(self, path: str) -> str | None:
        return self.contents(path).flaw

    def quiet_seconds(self, path: str) -> float:
        offer = self._offer(path)
        return offer.quiet_seconds if offer else self._local.quiet_seconds(path)

    def past(self, path: str) -> Past:
        return Past() if self._offer(path) else self._local.past(path)

    def _offer(self, path: str) -> Offer | None:
        return self._offers.get(self.tree[path].node) if path in self.tree else None
