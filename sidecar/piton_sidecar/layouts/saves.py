"""A set of files that may be a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from piton_sidecar.disk.tree import FileStat
from piton_sidecar.layouts import names

FIXED = "."
"""The name of the checkpoint whose files keep their names and are overwritten."""


@dataclass
class Save:
    name: str
    folder: str | None = None
    """The directory that holds it and nothing else, if there is one."""
    step: int | None = None
    order: int | None = None
    entries: dict[str, FileStat] = field(default_factory=dict)

    @cached_property
    def files(self) -> dict[str, FileStat]:
        """Links included."""
        return {path: entry for path, entry in self.entries.items() if entry.kind != "dir"}

    @cached_property
    def state(self) -> dict[str, FileStat]:
        return {path: entry for path, entry in self.files.items() if names.is_state(path, entry)}

    @cached_property
    def principal(self) -> dict[str, FileStat]:
        """The files whose writing amounts to a save."""
        return self.state or self.files

    @cached_property
    def began(self) -> int:
        """By this node's clock. A restored mtime may lie in the future; its ctime cannot."""
        entries = (self.principal or self.entries).values()
        return min((e.node, min(e.mtime_ns, e.ctime_ns or e.mtime_ns)) for e in entries)[1]

    @cached_property
    def ended(self) -> int:
        return max((e.mtime_ns for e in self.principal.values() if not e.node), default=0)

    @cached_property
    def beside(self) -> str:
        """The directory in which pointers to it lie."""
        return names.parent(self.name)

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

    def rewritten(self, stored: Mapping[str, FileStat]) -> set[str]:
        """The files that it had when it was stored, and that have been written since."""
        return {
            path
            for path, entry in self.files.items()
            if path in stored and stored[path].version != entry.version
        }
