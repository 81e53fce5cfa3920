"""Finds saves where no pattern describes them: by their numbers, or under fixed names."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from piton.config.layout import Rules
from piton_sidecar.disk.tree import FileStat
from piton_sidecar.layouts import names
from piton_sidecar.layouts.model import Context, Evidence
from piton_sidecar.layouts.names import Number, Strength
from piton_sidecar.layouts.saves import FIXED, Save
from piton_sidecar.layouts.shapes import Outline


class _Place(NamedTuple):
    """Where a path's number stands."""

    root: str
    number: Number
    run: tuple[str, ...]
    """Directories above it that tell runs apart, such as seed_1."""


def find(
    evidence: Evidence,
    tree: Mapping[str, FileStat],
    rules: Rules,
    context: Context,
    history: Sequence[Outline],
) -> list[Save]:
    numbered = _numbered(tree, rules, context.stored)
    unmarked = rules.marker and not any(save.find(rules.marker) for save in numbered)
    if rules.marker and unmarked and (marked := _marked_folders(tree, rules.marker)):
        return marked
    taken = {path for save in numbered for path in save.entries}
    others = {path: entry for path, entry in tree.items() if path not in taken}
    fixed = _fixed(evidence, others)
    if fixed is None or (numbered and rules.marker):
        return numbered
    overwritten = any(evidence.past(path).first for path in fixed.state)
    was_fixed = [outline.name == FIXED for outline in history[-2:]]
    if numbered:
        # Several files that are overwritten together are the checkpoint, and these snapshots.
        in_use = was_fixed[-1:] == [True] and (overwritten or was_fixed == [True, True])
        resumes = has_optimizer(fixed.files) or (in_use and len(fixed.state) > 1)
        return [fixed] if resumes and not has_optimizer(taken) else numbered
    # With the numbered saves deleted, what lay beside them does not become a checkpoint.
    leftovers = was_fixed[-1:] == [False] and not overwritten and not has_optimizer(fixed.files)
    return [] if leftovers else [fixed]


def has_optimizer(paths: Iterable[str]) -> bool:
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


def same_number(tree: Mapping[str, FileStat], name: str) -> set[str]:
    """The paths that belong with the numbered file or directory `name`."""
    wanted = _place(name)
    places = ((path, _place(path)) for path in tree) if wanted else ()
    return {
        path
        for path, place in places
        if place and wanted and (place.run, place.number.value) == (wanted.run, wanted.number.value)
    }


def _numbered(tree: Mapping[str, FileStat], rules: Rules, stored: Collection[str]) -> list[Save]:
    sets: dict[tuple[object, ...], dict[str, _Place]] = {}
    for path, entry in tree.items():
        place = _place(path)
        if place is None or names.is_occasional(place.root):
            continue
        # Such a directory may be a whole run's, with its logs.
        if place.number.strength < Strength.STEP and names.lies_in(path, names.LOGS):
            continue
        if entry.kind != "link" or place.root != path:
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
    tree: Mapping[str, FileStat], places: Mapping[str, _Place], stored: Collection[str]
) -> tuple[Save, Strength]:
    """It is named after its directory, or else after the weights that were written first."""
    weighty = {place.root for path, place in places.items() if names.is_state(path, tree[path])}

    def precedence(root: str) -> tuple[object, ...]:
        entry = tree.get(root) or FileStat("dir", 0, 0)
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


def _marked_folders(tree: Mapping[str, FileStat], marker: str) -> list[Save]:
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


def _fixed(evidence: Evidence, tree: Mapping[str, FileStat]) -> Save | None:
    entries = {
        path: entry
        for path, entry in tree.items()
        if not names.lies_in(path, (*names.LOGS, *names.SOURCES))
        and not evidence.past(path).restless
    }
    regular = {
        path: entry
        for path, entry in entries.items()
        if not names.is_occasional(path) and not names.is_media(path)
    }
    save = Save(FIXED, entries=regular)
    if not save.state:
        save = Save(FIXED, entries=entries)
    begun = any(not (names.is_settings(path) or names.is_media(path)) for path in save.files)
    if not begun:
        return None
    save.folder = posixpath.commonpath([names.parent(path) for path in save.principal]) or None
    return save
