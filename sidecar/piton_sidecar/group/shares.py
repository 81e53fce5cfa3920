"""Which files a node other than 0 has written for one save, and which beside it. No I/O."""

from collections.abc import Callable, Iterator

from piton.run.entry import FIXED_NAME
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts.labels import Rank
from piton_sidecar.layouts.members import Member
from piton_sidecar.layouts.tracker import SaveTracker


class LocalShares:
    """What a restore put on this disk is not this node's to offer."""

    def __init__(self, tracker: SaveTracker, is_restored: Callable[[str, FileStat], bool]) -> None:
        self._tracker, self._is_restored = tracker, is_restored

    def of(self, name: str) -> Tree:
        """The files that belong with node 0's save of this name."""
        tracker, wanted = self._tracker, self._tracker.labeller.label(name)
        if name == FIXED_NAME:
            paths = {path for path in tracker.members.unnumbered if self._is_state(path)}
        else:
            paths = {path for path in tracker.members.unnumbered if path.startswith(f"{name}/")}
        for member in self._members():
            label = member.label
            alike = wanted.root and label.identity == wanted.identity and label.meaning != "output"
            if alike or label.name == name:
                paths |= member.paths
        files = self._written(paths)
        return files if any(stat.kind != "dir" for stat in files.values()) else {}

    def later_than(self, name: str) -> str | None:
        """A later save of the same series, for which this one may have been rotated away."""
        wanted = self._tracker.labeller.label(name)
        for member in self._members():
            label = member.label
            later = label.family == wanted.family and label.counter.order > wanted.counter.order
            if later and wanted.counter.order and self.of(label.name):
                return label.name
        return None

    def flaw(self, files: Tree) -> str | None:
        tracker = self._tracker
        for path in sorted(files):
            if path in tracker.scratch.present:
                return f"{path} says that the save is under way"
            if flaw := tracker.directory.contents(path).flaw:
                return f"{path} {flaw}"
        return None

    def side(self, *, with_saves: bool = False) -> Tree:
        """The files and links outside the numbered saves."""
        tracker, paths = self._tracker, set(self._tracker.members.unnumbered)
        for member in self._members():
            if with_saves or member.save is None or member.label.meaning == "output":
                paths |= member.paths
        written = self._written(paths - tracker.scratch.present.keys())
        return {path: stat for path, stat in written.items() if stat.kind != "dir"}

    def _members(self) -> Iterator[Member]:
        for family in self._tracker.members.families.values():
            yield from family.values()

    def _is_state(self, path: str) -> bool:
        return self._tracker.labeller.rank(path, self._tracker.directory.tree[path]) >= Rank.STATE

    def _written(self, paths: set[str]) -> Tree:
        tree = self._tracker.directory.tree
        return {path: tree[path] for path in paths if not self._is_restored(path, tree[path])}
