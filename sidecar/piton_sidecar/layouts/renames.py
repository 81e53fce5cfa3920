"""Which files were renamed between two listings, and why."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from piton.run.names import parents
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts import names
from piton_sidecar.layouts.boundaries import Boundaries
from piton_sidecar.layouts.counters import Strength
from piton_sidecar.layouts.labels import Labeller
from piton_sidecar.layouts.scratch import Scratch

Purpose = Literal["publish", "retire"]
"""A new save gets its final name, or an old one makes way, as for model.pt.bak or ckpt.1."""


def find(
    old: Mapping[str, FileStat],
    changed: Tree,
    removed: Collection[str],
    was_growing: Callable[[str], bool],
) -> dict[str, str]:
    """The earlier path of each file that has moved, by its new path."""
    replaced = (p for p, stat in changed.items() if p in old and old[p].version != stat.version)
    sources = {old[p].inode: p for p in (*replaced, *removed) if old[p].kind == "file"}
    written, found = set(map(names.template, changed if sources else ())), {}
    for path, stat in changed.items():
        source = sources.get(stat.inode, path)
        is_new_here = path not in old or old[path].version != stat.version
        if source == path or stat.kind != "file" or not is_new_here:
            continue
        # A deleted file's inode number is soon given to a new file.
        may_have_grown = source in removed and names.template(source) not in written
        if old[source].mtime_ns == stat.mtime_ns or (
            may_have_grown and _are_related(source, path) and was_growing(source)
        ):
            found[path] = source
    return found


def _are_related(source: str, target: str) -> bool:
    return names.parent(source) == names.parent(target) or names.base(source) == names.base(target)


def purpose_by_name(source: str, target: str) -> Purpose | None:
    if names.template(source) == names.template(target):
        return "retire"
    for before, after in zip(source.split("/"), target.split("/"), strict=False):
        if before != after and before.startswith(after):
            return "publish"
        if before != after and after.startswith(before):
            return "retire"
    return None


def _moved_at(path: str, changed: Tree) -> float:
    """Renaming a folder sets the ctime of the folder, and not of the files in it."""
    return max(changed[p].ctime_ns for p in (path, *parents(path)) if p in changed) / 1e9


@dataclass(frozen=True)
class RenameReader:
    """Tells what a rename is for, by the saves that have been seen."""

    boundaries: Boundaries
    labeller: Labeller
    scratch: Scratch
    now: float

    def retires(self, source: str, target: str, changed: Tree) -> bool:
        """Whether an earlier save's file was moved out of the way."""
        save, last = self.boundaries.holder(source), self.boundaries.last
        if self.labeller.temporary_part(source) or source in self.scratch.present:
            return False
        before, after = self.labeller.label(source), self.labeller.label(target)
        if after.strength >= Strength.STEP > before.strength or self.was_growing(source):
            return False  # Such as last.pt, which gets its step once it is written.
        if purpose := purpose_by_name(source, target):
            return purpose == "retire"
        if save is None or last is None:
            return False
        return save is not last or self.boundaries.is_far(_moved_at(target, changed) - last.ended)

    def was_growing(self, path: str) -> bool:
        save, series = self.boundaries.holder(path), self.labeller.label(path).series
        part = save.part_with(path, series) if save else self.boundaries.between.get(series)
        if part is None or path not in part.files:
            return False
        if not part.files[path].size:  # It had just been opened, unless it is a marker.
            return not save or not (save.complete or self.now - save.touched_at > 1)
        return path not in part.whole
