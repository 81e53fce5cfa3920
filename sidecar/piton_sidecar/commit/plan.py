"""What a commit sends, what it refers to, and what it leaves for later. No I/O."""

import posixpath
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import NamedTuple

from piton.run import FileRecord
from piton.run.catalog import Files, Listing
from piton.run.names import id_in, link_stays_inside
from piton.transfer import Stored
from piton_sidecar.commit.index import LocalIndex
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts import names
from piton_sidecar.layouts.snapshots import Snapshot

MAX_OPEN_BYTES = 256 << 20
"""An open file is copied at each save, so it is left out past both this and the save's size."""

_MODEL_FILES = 256

Records = dict[str, FileRecord]


class Budget(NamedTuple):
    """How much of the side files one commit takes."""

    size: int
    files: int
    at_least_one: bool


WITH_A_SAVE = Budget(16 << 20, 256, at_least_one=False)
"""Small files, such as a tracker's run id, are committed together with the checkpoint."""
BY_THEMSELVES = Budget(64 << 20, 4096, at_least_one=True)


@dataclass
class CommitPlan:
    snapshot: Snapshot
    base: Listing
    before: Records
    """The side files of `base`."""
    same_save: bool
    """`base` is an earlier snapshot of this very save."""
    own: Records = field(default_factory=dict)
    """The save's folders and links, and its files if `base` has them all."""
    send_own: Tree = field(default_factory=dict)
    stored_own: Records = field(default_factory=dict)
    """Those of `send_own` that are in the bucket, in some folder."""
    keeps_own: bool = False
    side: Records = field(default_factory=dict)
    send_side: Tree = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    """Side files that a later commit takes."""
    refused: dict[str, str] = field(default_factory=dict)
    """Files that no commit takes, and why."""

    @property
    def changes_nothing(self) -> bool:
        same_own = self.keeps_own and _same(self.own, self.base.own)
        settled = bool(self.missing) or not self.base.top.missing
        return same_own and settled and not self.send_side and _same(self.side, self.before)

    def leave(self, path: str) -> None:
        """For a later commit. Until then the snapshot has the version before, if there is one."""
        self.missing.append(path)
        if path in self.before:
            self.side[path] = self.before[path]

    def deleted(self) -> tuple[str, ...]:
        """For a revision: the keys of the side files that are gone, and not just replaced."""
        gone = (file for path, file in self.before.items() if path not in self.side)
        kept = {*self.send_side, *self.own, *self.send_own, *self.snapshot.optional}
        keys = {f.key for f in gone if f.key.startswith("files/") and f.path not in kept}
        return tuple(sorted({*self.base.top.deleted, *keys}))


def _same(first: Records, second: Files) -> bool:
    """A folder's mtime moves with every write in it, and is no reason for a commit."""
    return first.keys() == second.keys() and all(
        file is second[path] or file.kind == "dir" or file == second[path]
        for path, file in first.items()
    )


@dataclass(frozen=True)
class Planner:
    root: str
    """The directory as the trainer sees it."""
    index: LocalIndex
    unreferenced: Callable[[Iterable[str]], set[str]]
    """Which of these keys no listed snapshot names."""
    is_restored: Callable[[str, FileStat], bool] = lambda path, stat: False

    def plan(
        self,
        snapshot: Snapshot,
        base: Listing,
        budget: Budget,
        *,
        same_save: bool,
        with_restless: bool = True,
        postponed: Collection[str] = (),
        gathers: bool = False,
    ) -> CommitPlan:
        """`gathers`: put the final model and the files beside it into one folder of the bucket."""
        plan = CommitPlan(snapshot, base, base.side(), same_save)
        self._plan_own(plan)
        todo = self._plan_side(plan, with_restless)
        for path in [path for path in todo if path in postponed]:
            plan.leave(path)
            del todo[path]
        self._spend(plan, todo, budget)
        if gathers:
            plan.send_side |= _scattered_model(plan)
        return plan

    def _plan_own(self, plan: CommitPlan) -> None:
        snapshot, base = plan.snapshot, plan.base.own if plan.same_save else {}
        if not (candidate := snapshot.candidate):
            plan.keeps_own = True
            return
        files = {path: stat for path, stat in candidate.files.items() if stat.kind == "file"}
        for path, stat in {**snapshot.folders, **candidate.files}.items():
            if path not in files and (record := self._without_object(plan, path, stat)):
                plan.own[path] = record
        newest = max((stat.mtime_ns for stat in files.values()), default=0)
        for path, pointer in candidate.pointers.items():
            link = FileStat("link", 0, newest, 0o777, target=pointer.target)
            if pointer.target and (record := self._without_object(plan, path, link)):
                plan.own[path] = replace(record, pointer=True)
        found = self._find(files, base)
        texts = [path for path, pointer in candidate.pointers.items() if pointer.target is None]
        plan.keeps_own = plan.same_save and all(
            path in base
            and (path in texts or (path in found and found[path].key == base[path].key))
            for path in (*files, *texts)
        )
        shares = {path: file for path, file in base.items() if file.node}
        if plan.keeps_own:
            plan.own = shares | plan.own | found | {path: base[path] for path in texts}
        else:
            plan.own = shares | plan.own
            kept = {path for path, file in found.items() if file.node and path in shares}
            plan.send_own = {path: stat for path, stat in files.items() if path not in kept}
            plan.stored_own = {path: file for path, file in found.items() if path not in kept}

    def _plan_side(self, plan: CommitPlan, with_restless: bool) -> Tree:
        """Gives the files whose version is not stored."""
        snapshot, before, side = plan.snapshot, plan.before, plan.side
        own = {*plan.own, *plan.send_own}
        _carry_over(plan, own)
        # The other node may have stored a later version than the one that was restored here.
        others = {path for path, file in before.items() if file.node}
        here = {
            p: s for p, s in snapshot.side.items() if not (p in others and self.is_restored(p, s))
        }
        files = {path: stat for path, stat in here.items() if stat.kind == "file"}
        found, todo = self._find(files, before, any_name=True), {}
        for path, stat in here.items():
            old = before.get(path)
            if stat.kind != "file":
                if record := self._without_object(plan, path, stat):
                    side[path] = old if old and old.kind == record.kind == "dir" else record
            elif path in found:
                # This disk's copy of another node's file is the one that was restored.
                new = found[path]
                outdated = old and old.node and (new.node or new.mtime_ns <= old.mtime_ns)
                side[path] = old if old and outdated else new
            elif old and path in snapshot.restless and not with_restless:
                side[path] = old
            elif not (path in snapshot.optional and self.index.has(path, stat)):
                todo[path] = stat
        for path in own & side.keys():
            del side[path]
        return todo

    def _spend(self, plan: CommitPlan, todo: Tree, budget: Budget) -> None:
        snapshot, linked = plan.snapshot, {stat.version for stat in plan.send_own.values()}
        limit = max(MAX_OPEN_BYTES, snapshot.candidate.size if snapshot.candidate else 0)
        # Overwritten weights are sent together or not at all, so that two saves never mix.
        pairs = [p for p, stat in todo.items() if p in plan.before and names.is_state(p, stat)]
        groups = [[path] for path in todo.keys() - set(pairs)] + ([pairs] if pairs else [])
        sizes = {p: 0 if stat.version in linked else stat.size for p, stat in todo.items()}
        size, count = budget.size, budget.files
        for group in sorted(groups, key=lambda g: (sum(sizes[path] for path in g), g)):
            for path in [p for p in group if p in snapshot.live and todo[p].size > limit]:
                plan.refused[path] = "it is held open, and is too large to copy at each save"
                group.remove(path)
            cost = sum(sizes[path] for path in group)
            first = budget.at_least_one and not plan.send_side
            if first or (cost <= size and len(group) <= count):
                size, count = size - cost, count - len(group)
                plan.send_side |= {path: todo[path] for path in group}
            else:
                for path in group:
                    plan.leave(path)

    def _find(self, files: Tree, base: Files, *, any_name: bool = False) -> Records:
        """The records of those whose object is still in the bucket."""
        found, unsure = Records(), Records()
        for path, stat in files.items():
            entry = self.index.find(path, stat)
            entry = entry or (self.index.under_another_name(stat) if any_name else None)
            if entry:
                record = entry.record
                if record.path != path or record.mode != stat.mode:
                    record = replace(record, path=path, mode=stat.mode)
                (found if path in base and base[path].key == record.key else unsure)[path] = record
        gone = self.unreferenced(record.key for record in unsure.values())
        return found | {path: record for path, record in unsure.items() if record.key not in gone}

    def _without_object(self, plan: CommitPlan, path: str, stat: FileStat) -> FileRecord | None:
        """Links become relative. One that leaves the directory could not be restored safely."""
        if stat.target is None:
            return record_of(path, stat)
        if target := inner_target(path, stat.target, self.root):
            return record_of(path, stat._replace(target=target))
        plan.refused[path] = f"the link {path} leads out of {self.root}"
        return None


def _carry_over(plan: CommitPlan, own: set[str]) -> None:
    """Side files about which the disk tells nothing stay as they were: stored, or missing."""
    for path, file in plan.before.items():
        # What another node stored is not deleted by being absent here.
        if file.node or not plan.snapshot.follows_deletions:
            plan.side[path] = file
    for path in plan.snapshot.held.keys() - own:
        if stored := plan.before.get(path) or plan.base.own.get(path):
            plan.side[path] = stored
        elif path in plan.base.top.missing:
            plan.missing.append(path)


def _scattered_model(plan: CommitPlan) -> Tree:
    snapshot, own = plan.snapshot, plan.snapshot.candidate
    saved_ns = max((stat.mtime_ns for stat in own.state.values()), default=0) if own else 0
    by_folder: dict[str, Tree] = {}
    for path, stat in snapshot.side.items():
        if path in plan.side and plan.side[path].key.startswith("files/"):
            by_folder.setdefault(names.parent(path), {})[path] = stat
    found: Tree = {}
    for files in by_folder.values():
        late = [
            p for p, stat in files.items() if names.is_state(p, stat) and stat.mtime_ns >= saved_ns
        ]
        scattered = len({id_in(plan.side[path].key) for path in files}) > 1
        if scattered and len(files) <= _MODEL_FILES and "model" in map(names.meaning, late):
            found |= files
    return found


def record_of(path: str, stat: FileStat, stored: Stored | None = None, node: int = 0) -> FileRecord:
    key, content = (stored.key, stored.content) if stored else ("", None)
    pointer = names.may_point(path, stat)
    return FileRecord(
        path, stat.kind, stat.mode, stat.mtime_ns, key, content, stat.target, pointer, node
    )


def inner_target(path: str, target: str, root: str) -> str | None:
    target = posixpath.normpath(target)
    if PurePosixPath(target).is_relative_to(root):
        target = posixpath.relpath(target, posixpath.join(root, posixpath.dirname(path)))
    return target if link_stays_inside(path, target) else None
