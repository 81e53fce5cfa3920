"""One save as all the nodes' disks hold it together. No I/O."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from piton.run import FileRecord
from piton.run.catalog import Files
from piton.run.names import escape
from piton_sidecar.commit.directory import NotYetError
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.group.messages import Offer, Order, Share
from piton_sidecar.layouts import names


class RoundFailedError(NotYetError):
    """The nodes' files are no complete save."""


class ShareLostError(RoundFailedError):
    """A node had its share and did not deliver it, so another round may well succeed."""


class ReusedNameError(RoundFailedError):
    reason = "NameReused"


@dataclass
class Union:
    """What the other nodes add. `FileStat.node` is the rank that sends a file."""

    own: Tree = field(default_factory=dict)
    side: Tree = field(default_factory=dict)
    skipped: dict[int, list[str]] = field(default_factory=dict)

    @property
    def senders(self) -> set[int]:
        return {stat.node for stat in (*self.own.values(), *self.side.values())}

    @property
    def contributors(self) -> set[int]:
        """The nodes that wrote a part of the save."""
        return {stat.node for stat in self.own.values() if stat.kind != "dir"}

    @property
    def written(self) -> Tree:
        """What later saves are compared with. It includes state that keeps its name."""
        fixed = {
            path: stat
            for path, stat in self.side.items()
            if names.is_state(path, stat) and names.meaning(path) == "model"
        }
        return self.own | {path: s for path, s in fixed.items() if not names.is_occasional(path)}

    def order(self) -> Order:
        skip = {rank: tuple(map(escape, paths)) for rank, paths in self.skipped.items()}
        return Order(senders=tuple(sorted(self.senders)), skip=skip)


def unite(is_local: Callable[[str], bool], stored: Files, offers: Mapping[int, Offer]) -> Union:
    """Where two nodes wrote one path, the lowest rank wins. `stored`: the side files so far."""
    union, taken = Union(), set()
    for rank, offer in sorted(offers.items()):
        if offer.problem:
            raise RoundFailedError(f"node {rank}: {offer.problem}")
        for offered, found in ((offer.files, union.own), (offer.side, union.side)):
            for path, stat in (each.stat(rank) for each in offered):
                old = stored.get(path) if found is union.side else None
                known = old and (0 < old.node < rank or _is_version(old, stat))
                if known or path in taken or is_local(path):
                    union.skipped.setdefault(rank, []).append(path)
                else:
                    found[path] = stat
                taken.add(path)
    return union


def accept(union: Union, shares: Mapping[int, Share]) -> tuple[list[FileRecord], list[FileRecord]]:
    """The save's files and the side files, if the former are exactly those that were judged."""
    for rank, share in shares.items():
        if share.problem:
            raise ShareLostError(f"node {rank}: {share.problem}")
    sent = {file.path: file for s in shares.values() for file in (i.record() for i in s.files)}
    if not all(path in sent and _is_version(sent[path], stat) for path, stat in union.own.items()):
        raise ShareLostError("a node sent other files than it had offered")
    return [sent[path] for path in union.own], [sent[path] for path in union.side if path in sent]


def _is_version(file: FileRecord, stat: FileStat) -> bool:
    return (file.node, file.size, file.mtime_ns) == (stat.node, stat.size, stat.mtime_ns)
