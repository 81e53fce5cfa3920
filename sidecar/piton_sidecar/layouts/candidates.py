"""The files of one save as they stand, and why they may not be a checkpoint yet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.formats.contents import Contents, Inspector, T
from piton_sidecar.layouts import names

TrainerState = Literal["running", "succeeded", "stopped", "gone", "unwatched"]
"""`succeeded`: it exited 0 undisturbed, on every node. `stopped`: it exited 0 after a stop notice.
`gone`: it ended in any other way. `unwatched`: nothing is known of it, as for `piton push`."""


class Problem(NamedTuple):
    """A reason not to confirm a save yet."""

    text: str
    recheck_in: float | None = None
    """Seconds after which it may lapse with no change on disk."""
    elsewhere: bool = False
    """Another node's share could settle it."""


@dataclass(frozen=True)
class Pointer:
    """A file or a link, made for one checkpoint, that leads the framework to it."""

    content: bytes = b""
    target: str | None = None


@dataclass(frozen=True)
class Directory:
    """The directory at one moment. Files of other nodes count as whole, and cannot be read."""

    tree: Mapping[str, FileStat]
    inspector: Inspector

    def contents(self, path: str) -> Contents:
        stat = self._local(path)
        return self.inspector.contents(path, stat) if stat else Contents()

    def parse(self, path: str, parser: Callable[[bytes], T]) -> T | None:
        stat = self._local(path)
        return self.inspector.parse(path, stat, parser) if stat else None

    def has(self, path: str, stat: FileStat) -> bool:
        """Whether that version is still here."""
        now = self.tree.get(path)
        return now is not None and (now is stat or now.version == stat.version)

    def _local(self, path: str) -> FileStat | None:
        stat = self.tree.get(path)
        return stat if stat and stat.kind == "file" and not stat.node else None


@dataclass
class Candidate:
    name: str
    files: Tree
    """What the save wrote, links included."""
    folder: str | None = None
    """The directory to which the rules' names are relative, if the save has one of its own."""
    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """Names of earlier saves that the framework needs beside this one."""
    pointers: Mapping[str, Pointer] = field(default_factory=dict)

    @cached_property
    def state(self) -> Tree:
        return {path: stat for path, stat in self.files.items() if names.is_state(path, stat)}

    @cached_property
    def beside(self) -> str:
        """The directory in which pointers to it lie."""
        return names.parent(self.name)

    @cached_property
    def size(self) -> int:
        return sum(stat.size for stat in self.files.values())

    @cached_property
    def inners(self) -> dict[str, str]:
        return {path: self.inner(path) for path in sorted(self.files)}

    def inner(self, path: str) -> str:
        """The path as rules name it: relative to the checkpoint's directory."""
        if self.folder and path.startswith(f"{self.folder}/"):
            return path[len(self.folder) + 1 :]
        return path.removeprefix(f"{self.beside}/")

    def find(self, *globs: str) -> list[str]:
        match = names.compiled(globs).match
        return [path for path, inner in self.inners.items() if match(inner)]
