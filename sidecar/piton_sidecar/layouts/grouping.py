"""Sorts a tree's paths into saves, logs, temporary files and the rest."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from piton.config.layout import Rules
from piton.run.names import parents
from piton_sidecar.disk.tree import FileStat
from piton_sidecar.layouts import conventions, names
from piton_sidecar.layouts.model import Context, Evidence
from piton_sidecar.layouts.saves import FIXED, Save
from piton_sidecar.layouts.shapes import Outline

_POINTER_NAME = re.compile(r"\.?(latest|last|current|newest)([-_.].*)?|checkpoint", re.IGNORECASE)


@dataclass
class Groups:
    saves: list[Save] = field(default_factory=list)
    rest: dict[str, FileStat] = field(default_factory=dict)
    logs: set[str] = field(default_factory=set)
    temporary: set[str] = field(default_factory=set)
    pointers: set[str] = field(default_factory=set)
    """Those that the rules declare."""


def group(evidence: Evidence, rules: Rules, context: Context, history: Sequence[Outline]) -> Groups:
    groups = set_aside(evidence.tree, rules)
    if rules.checkpoints:
        groups.saves = by_pattern(groups.rest, rules.checkpoints, _containers(groups, rules))
    else:
        groups.saves = conventions.find(evidence, groups.rest, rules, context, history)
    for save in groups.saves:
        for path in save.entries:
            del groups.rest[path]
    groups.logs |= {path for path in groups.rest if names.lies_in(path, names.LOGS)}
    groups.rest = {path: entry for path, entry in groups.rest.items() if path not in groups.logs}
    groups.logs = {path for path in groups.logs if evidence.tree[path].kind == "file"}
    return groups


def set_aside(tree: Mapping[str, FileStat], rules: Rules) -> Groups:
    """Takes out what can be part of no checkpoint."""
    temporary, logs = (*names.TEMPORARY, *rules.ignore), (*names.EVENTS, *rules.logs)
    pointers = {p.name: "link" if p.format == "link" else "file" for p in rules.pointers}
    groups = Groups()
    for path, entry in tree.items():
        if names.lies_in(path, temporary):
            groups.temporary.add(path)
        elif names.lies_in(path, logs):
            groups.logs.add(path)
        elif pointers.get(names.base(path)) == entry.kind:
            groups.pointers.add(path)
        else:
            groups.rest[path] = entry
    return groups


def _containers(groups: Groups, rules: Rules) -> frozenset[str]:
    """Directories that hold checkpoints, whatever their names suggest: run_1 in run_1/100."""
    holders = {names.parent(path) for path in groups.rest if names.base(path) == rules.marker}
    return frozenset().union(*map(parents, holders | groups.pointers)) - holders


def by_pattern(
    tree: Mapping[str, FileStat], pattern: str, containers: frozenset[str]
) -> list[Save]:
    saves: dict[str, Save] = {}
    for path, entry in tree.items():
        if found := _outermost_match(path, pattern, containers):
            root, captured = found
            if tree.get(root, entry).kind == "link":
                continue
            name = names.join(names.parent(root), captured.get("name", names.base(root))) or FIXED
            if name not in saves:
                step, order = (_integer(captured.get(key)) for key in ("step", "order"))
                is_folder = name in tree and tree[name].kind == "dir"
                saves[name] = Save(
                    name, name if is_folder else None, step, step if order is None else order
                )
            saves[name].entries[path] = entry
    return list(saves.values())


@lru_cache(1 << 15)
def _outermost_match(
    path: str, pattern: str, containers: frozenset[str]
) -> tuple[str, dict[str, str]] | None:
    folder, _, name = path.rpartition("/")
    if folder and (above := _outermost_match(folder, pattern, containers)):
        return above
    match = None if path in containers else re.fullmatch(pattern, name, re.DOTALL)
    return match and (path, {k: v for k, v in match.groupdict().items() if v is not None})


def _integer(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) <= 18 else None


def may_point(path: str, entry: FileStat) -> bool:
    """Whether the name is one that scripts give to a pointer of their own."""
    small = entry.kind == "file" and entry.size <= names.SMALL and not names.is_state(path, entry)
    return (small or entry.kind == "link") and bool(_POINTER_NAME.fullmatch(names.base(path)))
