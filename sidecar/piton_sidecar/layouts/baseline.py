"""What the bucket has of a directory, and where its newest checkpoint stands among the files."""

from collections.abc import Callable
from dataclasses import dataclass

from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts import names, replay
from piton_sidecar.layouts.candidates import Candidate
from piton_sidecar.layouts.labels import Labeller, Rank


@dataclass(frozen=True)
class Baseline:
    head: Candidate | None = None
    """The run's newest checkpoint. Its files need not all be on the disk."""
    head_id: str | None = None
    is_stored: Callable[[str, FileStat], bool] = lambda path, stat: False
    backfills: bool = False
    """Saves before the head are still to be stored. Otherwise retention may have deleted them."""

    def split_at_head(
        self, files: Tree, own: set[str], labeller: Labeller, *, copied: bool
    ) -> tuple[list[str], list[str]]:
        """The paths written before the head and after it, each in the order of writing.

        `own` are the head's files on the disk. If the directory was `copied`, times tell nothing.
        """

        def place(path: str) -> tuple[object, ...]:
            time = 0 if copied else replay.written_ns(files[path])
            return time, replay.natural_key(path, files[path], labeller)

        present = own & files.keys()
        weighty = {path for path in present if labeller.rank(path, files[path]) >= Rank.OCCASIONAL}
        boundary = min(map(place, weighty or present), default=None)
        # A new save may share a config with the one of its name that a rollback abandoned.
        new = {
            labeller.label(path).root
            for path, stat in files.items()
            if names.is_state(path, stat) and not self.is_stored(path, stat)
        }
        earlier, later = list[str](), list[str]()
        for path in sorted(files.keys() - own, key=place):
            stored, root = self.is_stored(path, files[path]), labeller.label(path).root
            if stored and not root:
                continue
            before = (stored and root not in new) or (boundary and place(path) < boundary)
            (earlier if before else later).append(path)
        return earlier, later
