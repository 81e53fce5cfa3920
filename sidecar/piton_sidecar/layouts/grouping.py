"""Sorts a tree's paths into saves, logs, temporary files and the rest."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from piton.config.layout import Rules
from piton_sidecar.disk.tree import Entry
from piton_sidecar.layouts import names
from piton_sidecar.layouts.model import Context, Evidence
from piton_sidecar.layouts.names import Number, Strength
from piton_sidecar.layouts.saves import FIXED, Save

_POINTER_NAME = re.compile(r"\.?(latest|last|current|newest)([-_.].*)?|checkpoint", re.IGNORECASE)


@dataclass
class Groups:
    saves: list[Save] = field(default_factory=list)
    rest: dict[str, Entry] = field(default_factory=dict)
    logs: set[str] = field(default_factory=set)
    temporary: set[str] = field(default_factory=set)
    pointers: set[str] = field(default_factory=set)
    """Those that the rules declare."""


class _Place(NamedTuple):
    """Where a path's number stands."""

    root: str
    number: Number
    run: tuple[str, ...]
    """Directories above it that tell runs apart, such as seed_1."""


def group(evidence: Evidence, rules: Rules, context: Context) -> Groups:
    groups = set_aside(evidence.tree, rules)
    if rules.checkpoints:
        groups.saves = by_pattern(groups.rest, rules.checkpoints)
    else:
        groups.saves = _by_convention(evidence, groups.rest, rules, context)
    for save in groups.saves:
        for path in save.entries:
            del groups.rest[path]
    groups.logs |= {path for path in groups.rest if names.lies_in(path, names.LOGS)}
    groups.rest = {path: entry for path, entry in groups.rest.items() if path not in groups.logs}
    groups.logs = {path for path in groups.logs if evidence.tree[path].kind == "file"}
    return groups


def set_aside(tree: Mapping[str, Entry], rules: Rules) -> Groups:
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


def by_pattern(tree: Mapping[str, Entry], pattern: str) -> list[Save]:
    saves: dict[str, Save] = {}
    for path, entry in tree.items():
        if found := _outermost_match(path, pattern):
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
def _outermost_match(path: str, pattern: str) -> tuple[str, dict[str, str]] | None:
    folder, _, name = path.rpartition("/")
    if folder and (above := _outermost_match(folder, pattern)):
        return above
    match = re.fullmatch(pattern, name, re.DOTALL)
    return match and (path, {k: v for k, v in match.groupdict().items() if v is not None})


def _integer(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) <= 18 else None


def _by_convention(
    evidence: Evidence, tree: Mapping[str, Entry], rules: Rules, context: Context
) -> list[Save]:
    numbered = _numbered(tree, rules, context.stored)
    unmarked = rules.marker and not any(save.find(rules.marker) for save in numbered)
    if rules.marker and unmarked and (marked := _marked_folders(tree, rules.marker)):
        return marked
    taken = {path for save in numbered for path in save.entries}
    others = {path: entry for path, entry in tree.items() if path not in taken}
    # Weights and optimizer under fixed names are the checkpoint, and numbered files snapshots.
    if numbered and (rules.marker or _has_optimizer(taken) or not _has_optimizer(others)):
        return numbered
    return _fixed(evidence, others, rules, context)


def _has_optimizer(paths: Iterable[str]) -> bool:
    return any(
        "optim" in names.base(path) and not names.is_text(path) and not names.is_occasional(path)
        for path in paths
    )


@lru_cache(1 << 15)
def _place(path: str) -> _Place | None:
    """The outermost of the components that most surely count saves."""
    parts = path.split("/")
    numbers = [(number, i) for i, part in enumerate(parts) if (number := names.number_in(part))]
    if not numbers:
        return None
    number, index = max(numbers, key=lambda found: (found[0].strength, -found[1]))
    run = tuple(p for p in parts[:index] if re.search(r"\d", p) and not names.is_part(p))
    return _Place("/".join(parts[: index + 1]), number, run)


def same_number(tree: Mapping[str, Entry], name: str) -> set[str]:
    """The paths that belong with the numbered file or directory `name`."""
    wanted = _place(name)
    places = ((path, _place(path)) for path in tree) if wanted else ()
    return {
        path
        for path, place in places
        if place and wanted and (place.run, place.number.value) == (wanted.run, wanted.number.value)
    }


def _numbered(tree: Mapping[str, Entry], rules: Rules, stored: Collection[str]) -> list[Save]:
    sets: dict[tuple[object, ...], dict[str, _Place]] = {}
    for path, entry in tree.items():
        place = _place(path)
        if place is None or names.is_occasional(place.root):
            continue
        # Such a directory may be a whole run's, with its logs.
        if place.number.strength < Strength.STEP and names.lies_in(path, names.LOGS):
            continue
        if entry.kind == "file" or place.root != path or entry.kind == "dir":
            sets.setdefault((place.run, place.number.value), {})[path] = place
    found = [_numbered_save(tree, places, stored) for places in sets.values()]
    marked = [(s, strength, bool(rules.marker and s.find(rules.marker))) for s, strength in found]
    weighty = [(save, strength) for save, strength, marker in marked if save.state or marker]
    if not weighty and any(names.is_state(path, entry) for path, entry in tree.items()):
        return []
    surest = max((strength for _, strength in weighty or found), default=Strength.STEP)
    kinds = {names.template(save.name) for save, strength in weighty if strength == surest}
    return [
        save
        for save, strength, marker in marked
        if strength == surest and (save.state or marker or _may_be_a_save(save, strength, kinds))
    ]


def _may_be_a_save(save: Save, strength: Strength, kinds: set[str]) -> bool:
    """Without weights, numbered files are more often samples or evaluations."""
    if kinds:
        return save.folder is not None and names.template(save.name) in kinds
    if strength < Strength.STEP:
        return False
    return not save.files or not all(names.is_media(path) for path in save.files)


def _numbered_save(
    tree: Mapping[str, Entry], places: Mapping[str, _Place], stored: Collection[str]
) -> tuple[Save, Strength]:
    """It is named after its directory, or else after the weights that were written first."""
    weighty = {place.root for path, place in places.items() if names.is_state(path, tree[path])}

    def precedence(root: str) -> tuple[object, ...]:
        entry = tree.get(root) or Entry("dir", 0, 0)
        written = 0 if entry.kind == "dir" else entry.mtime_ns
        return (root not in stored, entry.node, root not in weighty, written, root)

    first = min(places.values(), key=lambda place: precedence(place.root))
    name, (value, strength) = first.root, first.number
    save = Save(
        name,
        name if name not in tree or tree[name].kind == "dir" else None,
        None if strength == Strength.DATE else value,
        value,
        {path: tree[path] for path in places},
    )
    return save, strength


def _marked_folders(tree: Mapping[str, Entry], marker: str) -> list[Save]:
    """Directories of any name that hold the marker, and their siblings."""
    holders = {names.parent(path) for path in tree if names.matches(names.base(path), [marker])}
    if "" in holders:
        return []
    above = {names.parent(holder) for holder in holders}
    saves = {
        path: Save(path, path)
        for path, entry in tree.items()
        if entry.kind == "dir" and names.parent(path) in above
    }
    for path, entry in tree.items():
        folder = path
        while folder and folder not in saves:
            folder = names.parent(folder)
        if folder:
            saves[folder].entries[path] = entry
    return [save for name, save in saves.items() if save.state or name in holders]


def _fixed(
    evidence: Evidence, tree: Mapping[str, Entry], rules: Rules, context: Context
) -> list[Save]:
    entries = {
        path: entry
        for path, entry in tree.items()
        if not names.lies_in(path, names.LOGS) and not evidence.past(path).restless
    }
    regular = {
        path: entry
        for path, entry in entries.items()
        if not names.is_occasional(path) and not names.is_media(path)
    }
    save = Save(FIXED, entries=regular)
    if not save.state:
        save = Save(FIXED, entries=entries)
    begun = save.state or any(not (names.is_settings(p) or names.is_media(p)) for p in save.files)
    if not save.files or not (begun or context.trainer in ("succeeded", "unwatched")):
        return []
    save.folder = posixpath.commonpath([names.parent(path) for path in save.principal]) or None
    return [save]


def may_point(path: str, entry: Entry) -> bool:
    """Whether the name is one that scripts give to a pointer of their own."""
    small = entry.kind == "file" and entry.size <= names.SMALL and not names.is_state(path, entry)
    return (small or entry.kind == "link") and bool(_POINTER_NAME.fullmatch(names.base(path)))
