"""What a save looked like, and what another lacks by comparison."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from piton_sidecar.layouts import names
from piton_sidecar.layouts.model import Evidence, Problem, Shape
from piton_sidecar.layouts.saves import Save

SETTLE_SECONDS = 1.0
"""A trainer that lives this long after a file was closed did not close it by dying."""

_VERSION = 1
_MAX_KINDS = 128
_MAX_MARKS = 64


class Kind(NamedTuple):
    """The files of one save whose names differ only in numbers."""

    files: int
    nodes: int
    size: int


class Mark(NamedTuple):
    mtime_ns: int
    size: int
    """Negative if it was never seen whole."""
    node: int


@dataclass(frozen=True)
class Outline:
    layout: str
    name: str
    nodes: int
    kinds: dict[str, Kind]
    marks: dict[str, Mark]
    """The first and the last files that were written, for when the name is saved again."""
    pointers: tuple[str, ...] = ()

    def encode(self) -> Shape:
        fields = [
            _VERSION,
            self.layout,
            self.name,
            self.nodes,
            self.kinds,
            self.marks,
            self.pointers,
        ]
        return (json.dumps(fields, separators=(",", ":"), sort_keys=True),)


@lru_cache(64)
def decode(shape: Shape) -> Outline | None:
    """None for what another release wrote: that only costs the comparison."""
    try:
        version, layout, name, nodes, kinds, marks, pointers = json.loads(shape[0])
        outline = Outline(
            str(layout),
            str(name),
            int(nodes),
            {key: Kind(*map(int, kind)) for key, kind in kinds.items()},
            {path: Mark(*map(int, mark)) for path, mark in marks.items()},
            tuple(map(str, pointers)),
        )
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
        return None
    return outline if version == _VERSION else None


def kinds_of(save: Save, without: Collection[str] = ()) -> dict[str, list[str]]:
    kinds: dict[str, list[str]] = {}
    for path, inner in save.inners.items():
        if path not in without and not names.is_occasional(inner) and not names.is_media(inner):
            kinds.setdefault(names.template(inner), []).append(path)
    return kinds


def summarise(save: Save, paths: Sequence[str]) -> Kind:
    entries = [save.files[path] for path in paths]
    return Kind(len(entries), len({e.node for e in entries}), sum(e.size for e in entries))


def outline_of(
    save: Save, layout: str, nodes: int, counted: Collection[str], pointers: Collection[str]
) -> Outline:
    kinds = {key: summarise(save, paths) for key, paths in kinds_of(save, counted).items()}
    largest = sorted(kinds, key=lambda key: (-kinds[key].size, key))[:_MAX_KINDS]
    marks = {path: Mark(e.mtime_ns, e.size, e.node) for path, e in save.files.items()}
    return Outline(
        layout,
        save.name,
        nodes,
        {key: kinds[key] for key in largest},
        ends(marks, save.state),
        tuple(sorted(pointers)),
    )


def ends(marks: dict[str, Mark], state: Collection[str]) -> dict[str, Mark]:
    if len(marks) <= _MAX_MARKS:
        return marks
    paths = sorted(state if len(state) > 1 else marks, key=lambda path: (marks[path], path))
    return {path: marks[path] for path in paths[: _MAX_MARKS // 2] + paths[-_MAX_MARKS // 2 :]}


def lacking(save: Save, earlier: Sequence[Outline]) -> dict[str, Problem]:
    """By kind: the files that every earlier save had, from as many nodes, and this one lacks."""
    present = kinds_of(save)
    found = {}
    for key in earlier[-1].kinds:
        if any(key not in outline.kinds for outline in earlier):
            continue
        files = min(outline.kinds[key].files for outline in earlier)
        nodes = min(outline.kinds[key].nodes for outline in earlier)
        now = summarise(save, present.get(key, []))
        if not now.files:
            text = f"it lacks {key}, which earlier saves had"
        elif now.files < files:
            text = f"it has {now.files} of {key}, and earlier saves had {files}"
        elif now.nodes < nodes:
            text = f"{key} has come from {now.nodes} nodes, and in earlier saves from {nodes}"
        else:
            continue
        found[key] = Problem(text, elsewhere=True)
    return found


def absent_nodes(save: Save, earlier: Sequence[Outline]) -> set[int]:
    """Ranks that had a share in every earlier save, and have none in this one."""
    had = [
        {mark.node for mark in outline.marks.values()}.union(
            *(range(kind.nodes) for kind in outline.kinds.values() if kind.nodes == outline.nodes)
        )
        for outline in earlier
    ]
    return set.intersection(*had) - {0, *(entry.node for entry in save.files.values())}


def short(save: Save, evidence: Evidence, earlier: Sequence[Outline]) -> Iterator[Problem]:
    """In an unknown format only the size shows a cut, and a killed trainer closes its files."""
    for key, paths in kinds_of(save).items():
        sizes = [outline.kinds[key].size for outline in earlier if key in outline.kinds]
        unchecked = [
            p for p in paths if not save.files[p].node and not evidence.contents(p).checked
        ]
        size = summarise(save, paths).size
        if not sizes or not unchecked or size == sizes[-1] or save.files[paths[0]].kind == "link":
            continue
        small = names.is_text(key) if min(sizes) < 0 else max(sizes) <= names.SMALL
        written_at_once = small and not any(path in save.state for path in paths)
        if written_at_once and (size or not min(sizes)):
            continue
        floor = min(sizes) if len(sizes) > 1 and len(set(sizes)) == 1 else 0.9 * min(sizes)
        wait = SETTLE_SECONDS - min(evidence.quiet_seconds(path) for path in unchecked)
        before = f", against {sizes[-1]:,} before," if sizes[-1] >= 0 else ""
        text = f"{key} has {size:,} bytes{before} and may be cut off"
        if size < floor and not _shrank_for_good(save, evidence, unchecked[0]):
            yield Problem(
                text, elsewhere=len(paths) < earlier[-1].kinds.get(key, Kind(0, 0, 0)).files
            )
        elif wait > 0:
            yield Problem(text, wait)


def _shrank_for_good(save: Save, evidence: Evidence, path: str) -> bool:
    """The version before was no larger, and the trainer went on from it."""
    before = evidence.past(path).replaced
    settled = bool(before) and before[-1].quiet_seconds >= SETTLE_SECONDS
    return settled and before[-1].size * 0.9 <= save.files[path].size < before[-1].size * 1.1


def outline_from(save: Save, marks: Mapping[str, Mark]) -> Outline:
    """Stands in for a first save that was overwritten before it could be committed."""
    kinds = {
        key: Kind(len(paths), 1, sum(marks[path].size for path in paths))
        for key, paths in kinds_of(save).items()
        if all(path in marks for path in paths)
    }
    return Outline("", save.name, 1, kinds, dict(marks))
