"""Which files were renamed between two listings, and what the names say about why."""

from collections.abc import Callable, Collection, Mapping
from typing import Literal

from piton.run.names import parents
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts import names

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


def moved_at(path: str, changed: Tree) -> float:
    """Renaming a folder sets the ctime of the folder, and not of the files in it."""
    return max(changed[p].ctime_ns for p in (path, *parents(path)) if p in changed) / 1e9
