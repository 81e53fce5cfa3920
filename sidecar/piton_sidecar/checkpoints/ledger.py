"""What is known of the files on this disk. Losing it costs time, never a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from piton.run import Entry as JournalEntry
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.runtime.node_config import read_json, write_json

RESTORING = "restoring"
"""In place of a head: what is on the disk may be half of a restore."""


@dataclass
class Held:
    """A checkpoint that needs no more work, as it was then."""

    entries: Tree
    id: str | None = None
    """None for one that is not this run's, or that retention did not want."""
    own: bool = False
    """Saved on this disk since the last restore."""
    pointers: list[str] = field(default_factory=list)
    reopened: bool = False
    """Another node has more files for it."""


@dataclass
class Ledger:
    path: Path
    url: str
    head: str | None = None
    """The manifest of the run's newest checkpoint, when this disk last had a part in the run."""
    units: dict[str, Held] = field(default_factory=dict)
    newest_name: str | None = None
    newest_ns: int = 0
    """When the newest was saved or restored, by this disk's clock."""
    loose: Tree = field(default_factory=dict)
    restored: Tree = field(default_factory=dict)
    """With several nodes: what the restore put here, and whose share it was."""
    shared_names: list[str] = field(default_factory=list)
    """With several nodes: the names that have had shares from other nodes than 0."""

    @classmethod
    def load(cls, path: Path, url: str) -> "Ledger | None":
        saved = read_json(path)
        if not saved or saved["format"] != 1 or saved["url"] != url:
            return None
        units = {
            name: Held(_tree(entries), *rest) for name, (entries, *rest) in saved["units"].items()
        }
        loose, restored = _tree(saved["loose"]), _tree(saved["restored"])
        name, time = saved["newest"]
        return cls(path, url, saved["head"], units, name, time, loose, restored, saved["shared"])

    def save(self) -> None:
        units = {
            name: (held.entries, held.id, held.own, held.pointers)
            for name, held in self.units.items()
        }
        write_json(
            self.path,
            {
                "format": 1,
                "url": self.url,
                "head": self.head,
                "units": units,
                "newest": (self.newest_name, self.newest_ns),
                "loose": self.loose,
                "restored": self.restored,
                "shared": self.shared_names,
            },
        )

    def continues(self, entry: JournalEntry) -> bool:
        """Whether no other disk has moved the run on, and no rollback has moved it back."""
        return self.head == (entry.newest.manifest if entry.newest else None)

    def forget_vanished(self, tree: Mapping[str, FileStat]) -> None:
        for name, held in list(self.units.items()):
            if not any(path in tree for path in held.entries):
                del self.units[name]
        self.loose = {path: entry for path, entry in self.loose.items() if path in tree}

    def was_restored(self, path: str, entry: FileStat) -> bool:
        old = self.restored.get(path)
        return old is not None and entry.kind != "dir" and old.version == entry.version


def _tree(saved: Mapping[str, list[object]]) -> Tree:
    return {path: FileStat._make(fields) for path, fields in saved.items()}
