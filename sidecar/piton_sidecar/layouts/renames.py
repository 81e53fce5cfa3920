"""Which files were renamed between two listings, and what the names say about why."""

from collections.abc import Callable, Collection
from typing import Literal

from piton.run.names import parents
from piton_sidecar.disk.tree import Tree
from piton_sidecar.layouts import names

Purpose = Literal["publish", "retire"]
"""A new save gets its final name, or an old one makes way, as for model.pt.bak or ckpt.1."""


def find(
    old: Tree, changed: Tree, removed: Collection[str], was_growing: Callable[[str], bool]
) -> dict[str, str]:
    """The earlier path of each file that has moved, by its new path."""
    replaced = (p for p, stat in changed.items() if p in old and old[p].version != stat.version)
    sources = {old[p].inode: p for p in (*replaced, *removed) if old[p].kind == "file"}
    found = {}
    for path, stat in changed.items():
        source = sources.get(stat.inode, path)
        is_new_here = path not in old or old[path].version != stat.version
        if source == path or stat.kind != "file" or not is_new_here:
            continue
        # A deleted file's inode number is soon given to a new file.
        if old[source].mtime_ns == stat.mtime_ns or (source in removed and was_growing(source)):
            found[path] = source
    return found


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
