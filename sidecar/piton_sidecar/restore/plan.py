"""What a restore brings, and what it moves out of the trainer's sight. No I/O."""

import posixpath
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from piton.run import Checkpoint, FileRecord
from piton.run.catalog import Files, Listing
from piton.run.entry import FIXED_NAME
from piton.run.manifest import overlay
from piton.run.names import parents, unescape
from piton_sidecar.layouts import names, replay
from piton_sidecar.layouts.counters import Strength
from piton_sidecar.layouts.labels import Rank
from piton_sidecar.layouts.saves import Save
from piton_sidecar.layouts.timeline import Timeline


@dataclass(frozen=True)
class RestorePlan:
    files: Sequence[FileRecord]
    move_aside: frozenset[str]
    """Local paths that the trainer must not find. They are moved aside, and never deleted."""


def resume_path(root: str, checkpoint: Checkpoint, own: Iterable[FileRecord]) -> str:
    """Format 1 did not record it: the checkpoint's file or folder, or else where its files lie."""
    name = unescape(checkpoint.path or checkpoint.name)
    paths = [file.path for file in own if not file.pointer]
    if not checkpoint.path and name not in paths:
        name = posixpath.commonpath([posixpath.dirname(path) for path in paths] or [""])
    inside = posixpath.normpath(posixpath.join("/", name)).lstrip("/")
    return posixpath.normpath(posixpath.join(root, inside))


def files_to_restore(listing: Listing, needed: Iterable[Files]) -> list[FileRecord]:
    """`needed`: the files of the earlier saves that the framework needs beside this one."""
    earlier = (file for files in needed for file in files.values() if not file.pointer)
    return overlay(earlier, listing.records())


def plan_restore(
    files: Sequence[FileRecord],
    checkpoint: Checkpoint | None,
    local: Timeline,
    later_paths: Collection[str],
    now_ns: int,
) -> RestorePlan:
    """Decide which local paths to move aside before `files` are put in place.

    `local` has seen the directory. `later_paths` holds the paths that a later snapshot of the run
    has. A file that the run does not know, and that no trainer would resume from, stays where it
    is, because it may be the user's.
    """
    tree, tracker = local.tree, local.tracker
    wanted = {file.path for file in files}
    series = {tracker.labeller.label(path).series for path in wanted} if tree else set()
    series.update(name for pattern in local.history.patterns for name in pattern.usage)
    restored_ns = min(now_ns, max((file.mtime_ns for file in files), default=0))
    move_aside, harmless = set(tracker.unstored["pointer"]) | tracker.scratch.present.keys(), set()
    for save in tracker.saves:
        if _is_harmless(save, checkpoint, wanted, restored_ns):
            harmless |= _paths(save, local)
        elif save.name != FIXED_NAME:
            move_aside |= _paths(save, local)
        elif not save.complete or (checkpoint and checkpoint.name == FIXED_NAME):
            move_aside |= save.state().keys()
        elif checkpoint is None:
            move_aside.update(path for path in save.paths() if path in later_paths)
    for path in tree.keys() - wanted - harmless:
        stat, label = tree[path], tracker.labeller.label(path)
        if tracker.labeller.use(path, stat) != "stored":
            continue
        if stat.kind == "dir":
            is_of_the_run = checkpoint is not None and label.series in series
            misleads = label.root == path and (is_of_the_run or label.strength >= Strength.STEP)
        else:
            is_later = label.series in series and replay.written_ns(stat) > restored_ns
            outdated = path in later_paths or names.may_point(path, stat) or is_later
            misleads = bool(checkpoint and outdated) or _is_unusable(path, wanted, local)
        move_aside.update([path] if misleads else ())
    # A temporary file must not keep a later save's folder in the trainer's sight.
    movable = move_aside | tracker.unstored["temporary"]
    staying = {path for path, stat in tree.items() if stat.kind != "dir" and path not in movable}
    occupied = {folder for path in staying | wanted for folder in parents(path)}
    return RestorePlan(files, frozenset(move_aside - wanted - occupied))


def _is_unusable(path: str, wanted: Collection[str], local: Timeline) -> bool:
    """Weights that are cut off, or a log that SQLite would apply to the restored database."""
    if path.endswith(names.DATABASE_COMPANIONS):
        return path.rpartition("-")[0] in wanted
    weighty = local.tracker.labeller.rank(path, local.tree[path]) >= Rank.OCCASIONAL
    return weighty and local.tracker.directory.contents(path).flaw is not None


def _paths(save: Save, local: Timeline) -> set[str]:
    found = set(save.candidate.files if save.candidate else ())
    for part in save.parts.values():
        member = local.tracker.members.find(part.label)
        found.update(p for p in (member.paths if member else ()) if local.tree[p].kind == "dir")
    return found


def _is_harmless(
    save: Save, checkpoint: Checkpoint | None, wanted: Collection[str], restored_ns: int
) -> bool:
    """Complete, and older by step and by mtime, so that no framework would prefer it."""
    found, step = save.complete, checkpoint.step if checkpoint else None
    if found is None or step is None or found.step is None or found.step >= step:
        return False
    return found.name != FIXED_NAME and all(
        stat.mtime_ns <= restored_ns for path, stat in found.state.items() if path not in wanted
    )
