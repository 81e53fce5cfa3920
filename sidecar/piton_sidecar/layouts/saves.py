"""One save, as the writes that make it up."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from piton.run.entry import FIXED_NAME
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts import names
from piton_sidecar.layouts.candidates import Candidate, Directory, Problem
from piton_sidecar.layouts.history import Usage
from piton_sidecar.layouts.labels import Label, Rank

TICK_SECONDS = 0.02
"""The file system's clock is coarse, so times that are closer than this tell no order."""


class Write(NamedTuple):
    path: str
    stat: FileStat
    label: Label
    rank: Rank
    at: float
    """Seconds, by the file system's clock."""
    number: int
    """Its place among all the writes that were seen."""
    look: int
    """Which look at the directory showed it."""


class Deletion(NamedTuple):
    at: float
    """By the monotonic clock."""
    renamed: bool


@dataclass(eq=False)
class Part:
    """The files of one series that one save wrote, such as a shard from each rank."""

    first: Write
    files: Tree
    ended: float
    rank: Rank
    whole: dict[str, bool] = field(default_factory=dict)
    """The paths whose version in `files` was seen whole, and whether their format proved it."""
    late: bool = False
    """It began after its save had been found complete."""

    @classmethod
    def of(cls, write: Write, *, late: bool = False) -> "Part":
        return cls(write, {write.path: write.stat}, write.at, write.rank, late=late)

    @property
    def label(self) -> Label:
        return self.first.label

    @property
    def began(self) -> float:
        return self.first.at

    def add(self, write: Write) -> None:
        self.files[write.path] = write.stat
        self.whole.pop(write.path, None)
        self.ended, self.rank = max(self.ended, write.at), max(self.rank, write.rank)


@dataclass(eq=False)
class Save:
    number: int
    """The number of its first write. It orders the saves."""
    began_at: float
    """By the monotonic clock, as `touched_at` is."""
    touched_at: float
    parts: dict[str, Part] = field(default_factory=dict)
    """The weights and state, and all else in a numbered folder, by series."""
    leading: dict[str, Part] = field(default_factory=dict)
    """Lighter files that were written once before it, such as a progress.json."""
    trailing: dict[str, Part] = field(default_factory=dict)
    """Lighter files that were written once after it, such as a link named latest."""
    frequent: set[str] = field(default_factory=set)
    """Series that were written more often than once around it."""
    vanished: dict[str, Deletion] = field(default_factory=dict)
    """Its files that are gone, unless they are known to have been scratch."""
    rewrites: "Save | None" = None
    """The earlier save that had its numbered name."""
    after: float = -math.inf
    """When the save before it ended."""
    successor: "Save | None" = None
    moved_on: bool = False
    """The trainer has written one of its series again, so it was done with this save."""
    unsure_start: bool = False
    """The pauses and the order of the writes disagree about where it began."""
    announced: bool = False
    """The trainer itself has said that it ended."""
    announced_step: int | None = None

    known: frozenset[str] = frozenset()
    """Those of its series that earlier saves had too."""
    usual: dict[str, list[Usage]] = field(default_factory=dict)
    """What those saves wrote."""
    learned: bool = False
    """It is in the history, or was found unfit for it."""
    candidate: Candidate | None = None
    proofs: list[Problem] | None = None
    """What showed it to be incomplete, when its files were last all on the disk."""
    problems: list[Problem] = field(default_factory=list)
    complete: Candidate | None = None
    """Its files when they were last found complete."""
    unsettled: set[str] = field(default_factory=set)
    """Files that came with it and are not known to be finished, such as a first best.pt."""

    stored: Candidate | None = None
    checkpoint_id: str | None = None
    uploaded: bool = False
    """Its files may be in the bucket, or pinned, though they have left the directory."""
    passed_over: bool = False
    """It is not to be stored: its files are gone, or retention would delete it at once."""

    @property
    def began(self) -> float:
        return min((part.began for part in self.parts.values()), default=0)

    @property
    def ended(self) -> float:
        return max((part.ended for part in self.parts.values()), default=0)

    @property
    def rank(self) -> Rank:
        return max((part.rank for part in self.parts.values()), default=Rank.OTHER)

    @property
    def name(self) -> str:
        return self.candidate.name if self.candidate else ""

    @property
    def title(self) -> str:
        """For messages."""
        if self.name not in (FIXED_NAME, ""):
            return self.name
        step = self.candidate.step if self.candidate else None
        return "the last save" if step is None else f"step {step}"

    @property
    def why(self) -> str:
        """Why it is not stored."""
        return "; ".join(each.text for each in self.problems[:3]) or "a node's share is missing"

    def has_root(self, root: str) -> bool:
        return bool(root) and any(part.label.root == root for part in self.parts.values())

    def state(self) -> Tree:
        files = (item for part in self.parts.values() for item in part.files.items())
        return {path: stat for path, stat in files if names.is_state(path, stat)}

    def is_on(self, directory: Directory) -> bool:
        return all(directory.has(path, stat) for path, stat in self.state().items())

    def all_parts(self) -> Iterator[Part]:
        for parts in (self.parts, self.leading, self.trailing):
            yield from parts.values()

    def paths(self) -> set[str]:
        return {path for part in self.all_parts() for path in part.files}

    def part_with(self, path: str, series: str) -> Part | None:
        found = (parts.get(series) for parts in (self.parts, self.trailing, self.leading))
        return next((part for part in found if part and path in part.files), None)

    def remove(self, path: str) -> None:
        self.vanished.pop(path, None)
        for parts in (self.parts, self.leading, self.trailing):
            for series, part in list(parts.items()):
                if part.files.pop(path, None) and not part.files:
                    del parts[series]
