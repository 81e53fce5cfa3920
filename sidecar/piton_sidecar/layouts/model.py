"""What a layout is asked, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeVar

from piton_sidecar.disk.tree import FileStat

TrainerState = Literal["running", "succeeded", "gone", "unwatched"]
"""`succeeded`: exited 0 undisturbed, on every node. `gone`: ended in any other way.
`unwatched`: someone hands over a directory at rest, and nothing is known of its trainer."""

T = TypeVar("T")

Shape = tuple[str, ...]
"""What one save looked like. Opaque outside this package; stored with each checkpoint."""


class Contents(NamedTuple):
    """What a look inside a file showed."""

    flaw: str | None = None
    checked: bool = False
    """Its format is one in which a cut would have shown."""
    facts: Mapping[str, float] = {}
    """Plain numbers that it states about itself, such as `global_step`."""
    mentions: frozenset[str] = frozenset()
    """Base names of the shards and checkpoints to which it refers."""


class Version(NamedTuple):
    mtime_ns: int
    size: int
    quiet_seconds: float


class Past(NamedTuple):
    """What was seen of a path while watching."""

    appeared_ns: int = 0
    """Its mtime when it was first seen, whole or not."""
    born_ns: int = 0
    """When it was created, if the file system tells; else `appeared_ns`."""
    first: Version | None = None
    """The first version that was whole and then written anew."""
    replaced: Sequence[Version] = ()
    """The last few such versions."""
    restless: bool = False
    """A text file that keeps changing between saves."""


class Evidence(Protocol):
    """A checkpoint directory at one moment."""

    @property
    def tree(self) -> Mapping[str, FileStat]: ...

    def parse(self, path: str, parser: Callable[[bytes], T]) -> T | None:
        """None if it is absent, too large, malformed, or on another node."""

    def contents(self, path: str) -> Contents: ...

    def flaw(self, path: str) -> str | None:
        """Why the file is not whole: cut off, unreadable, or open for writing."""

    def quiet_seconds(self, path: str) -> float:
        """For how long it has been seen unchanged, while the trainer was running."""

    def past(self, path: str) -> Past: ...


class Problem(NamedTuple):
    """A reason not to commit yet."""

    text: str
    recheck_in: float | None = None
    elsewhere: bool = False
    """Another node's share could settle it."""


@dataclass(frozen=True)
class Context:
    trainer: TrainerState
    history: Sequence[Shape] = ()
    """Shapes of the last few commits, oldest first."""
    stored: Mapping[str, Mapping[str, FileStat]] = field(default_factory=dict)
    """Checkpoints that were committed from this disk or restored to it, by name, as they were."""
    nodes: int = 1
    """Above 1, the tree unites this many disks, and `FileStat.node` tells them apart."""


@dataclass(frozen=True)
class Pointer:
    """A file or a link, made for one checkpoint, that leads the framework to it."""

    content: bytes = b""
    target: str | None = None


@dataclass(frozen=True)
class Unit:
    """One checkpoint on disk, complete or not."""

    name: str
    """The path to resume from: a directory, a file, a prefix, or `.` for fixed names."""
    paths: frozenset[str]
    """Its files, links and directories. No temporary names, and no other unit's paths."""
    problems: tuple[str, ...] = ()
    """Why it must not be committed yet. Empty when it is complete."""
    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """Names of other units that the framework needs beside this one."""
    pointers: Mapping[str, Pointer] = field(default_factory=dict)
    shape: Shape = ()
    recheck_in: float | None = None
    """Seconds after which the verdict may change with no change on disk."""
    lacks_only_shares: bool = False
    """It is incomplete, but only for want of files that other nodes may have."""


@dataclass(frozen=True)
class Survey:
    """Every path in the tree is a unit's, or loose, or a log, or a pointer, or temporary."""

    layout: str
    units: Sequence[Unit] = ()
    """In the order of saving; the last is the one to resume from, if it is complete."""
    loose: frozenset[str] = frozenset()
    """Outside any checkpoint, and restored with the newest: a final model, a config."""
    logs: frozenset[str] = frozenset()
    """Growing files, which are mirrored and never restored."""
    pointers: frozenset[str] = frozenset()
    """The trainer's own pointer files, which are never stored as they are."""
    caveat: str | None = None
    """Set when completeness rests on a heuristic; says so, and how to declare a marker."""
    recheck_in: float | None = None
    """Set while a loose file is open for writing, since closing it changes no listing."""
