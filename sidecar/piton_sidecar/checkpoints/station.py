"""What all the work on one node's checkpoint directory is done with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from piton.transfer import Transfer
from piton_sidecar.checkpoints.draft import inner_target
from piton_sidecar.checkpoints.observer import Observer
from piton_sidecar.checkpoints.pins import Pins
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.runtime.status import StatusReporter


@dataclass(frozen=True)
class Station:
    observer: Observer
    transfer: Transfer
    work_dir: Path
    status: StatusReporter

    def pin(self, entries: Mapping[str, FileStat], *, copy: bool = False) -> Pins:
        return Pins(self.observer.root, self.work_dir, entries, copy=copy)

    def storable(self, entries: Mapping[str, FileStat]) -> Tree:
        """Links become relative. One that leaves the directory could not be restored safely."""
        root = self.observer.settings.path
        kept: Tree = {}
        for path, entry in entries.items():
            if entry.target is None:
                kept[path] = entry
            elif target := inner_target(path, entry.target, root):
                kept[path] = entry._replace(target=target)
            else:
                self.status.warn(
                    "LinkNotStored",
                    f"the link {path} leads out of {root} and is not stored; copy its target in",
                )
        return kept
