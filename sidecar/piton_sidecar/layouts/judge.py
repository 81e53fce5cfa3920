"""Decides for each save, oldest first, whether it is complete."""

from collections.abc import Iterator, Sequence
from itertools import islice

from piton.config.layout import Rules
from piton_sidecar.formats import checks
from piton_sidecar.layouts import markers, names, overwrites, shapes, shards
from piton_sidecar.layouts.evidence import CHANGING, OPEN
from piton_sidecar.layouts.grouping import Groups
from piton_sidecar.layouts.model import Context, Evidence, Problem
from piton_sidecar.layouts.pointers import Pointing
from piton_sidecar.layouts.saves import FIXED, Save
from piton_sidecar.layouts.shapes import Outline

QUIET_SECONDS = 5
POLL_SECONDS = 0.1
_COMPARED = 3
_LOOK_AROUND = 16


def has_marker(rules: Rules) -> bool:
    return bool(rules.marker) or any(pointer.marks for pointer in rules.pointers)


def quiet_seconds(rules: Rules) -> int:
    if rules.quiet_seconds is not None:
        return rules.quiet_seconds
    return 0 if has_marker(rules) else QUIET_SECONDS


class Judge:
    """Proofs of incompleteness always hold. Doubts lapse when the trainer moves on or succeeds."""

    def __init__(
        self,
        evidence: Evidence,
        rules: Rules,
        context: Context,
        groups: Groups,
        history: Sequence[Outline],
    ) -> None:
        self._evidence, self._rules, self._context, self._groups = evidence, rules, context, groups
        self._position = {save.name: index for index, save in enumerate(groups.saves)}
        self._history = [outline for outline in history if outline.nodes == context.nodes]
        self._accepted: list[Outline] = []
        self._heuristic = not has_marker(rules) or quiet_seconds(rules) > 0
        compare = rules.compare_with_earlier
        self._compares = (self._heuristic or context.nodes > 1) if compare is None else compare

    def problems(self, save: Save, outline: Outline, pointing: Pointing) -> list[Problem]:
        stored = self._context.stored.get(save.name, {})
        if stored and not save.rewritten(stored) and save.files.keys() <= stored.keys():
            tree = self._evidence.tree
            if lost := [p for p, e in stored.items() if p not in tree and e.kind != "dir"]:
                text = f"{save.inner(min(lost))} was deleted after it was stored"
                return [Problem(text, elsewhere=all(stored[path].node for path in lost))]
            self._accepted.append(outline)
            return []
        if not save.files:
            return [Problem("it has no files yet")]
        earlier = self._earlier(save, outline)
        problems = [*self._flaws(save, earlier), *pointing.problems]
        problems += markers.unmet(save, self._evidence, self._rules, self._context.nodes)
        problems += shards.missing(save, self._evidence)
        if all(problem.elsewhere for problem in problems):
            problems += self._doubts(save, outline, earlier, pointing)
        if not problems and (earlier or not self._may_be_half_deleted(save, outline)):
            self._accepted.append(outline)
        return problems

    def _may_be_half_deleted(self, save: Save, outline: Outline) -> bool:
        """Rotation eats the oldest save file by file, and it is then no measure for others."""
        return any(shapes.kinds_of(s).keys() > outline.kinds.keys() for s in self._later(save)[:1])

    def _flaws(self, save: Save, earlier: Sequence[Outline]) -> Iterator[Problem]:
        for path in sorted(save.files):
            flaw = self._evidence.flaw(path)
            inner = save.inner(path)
            if flaw is None or (flaw == checks.EMPTY and self._meant_empty(save, path, earlier)):
                continue
            if checks.is_unreadable(flaw):
                yield Problem(flaw.replace(" it:", f" {inner}:", 1), shapes.SETTLE_SECONDS)
            else:
                yield Problem(f"{inner} {flaw}", POLL_SECONDS if flaw in (OPEN, CHANGING) else None)

    def _meant_empty(self, save: Save, path: str, earlier: Sequence[Outline]) -> bool:
        """A marker may be empty; so may a file that was before, or that the trainer left so."""
        rules, inner = self._rules, save.inner(path)
        if rules.marker and names.matches(inner, [rules.marker]):
            return not (rules.compare_with_earlier or rules.checkpoints or path in save.state)
        kind = earlier[-1].kinds.get(names.template(inner)) if earlier else None
        if kind is not None:
            return kind.size == 0
        left = self._context.trainer == "succeeded" or bool(self._later(save))
        marked = rules.marker and not rules.compare_with_earlier and save.find(rules.marker)
        return path not in save.state and bool(left or marked)

    def _earlier(self, save: Save, outline: Outline) -> list[Outline]:
        """The last few saves of the same kind. What a name became replaces what it was."""
        position = self._position[save.name]
        # With several nodes, this disk has only its own share of the earlier saves.
        on_disk = self._accepted[-_LOOK_AROUND:] if self._context.nodes == 1 else []
        found = {
            before.name: before
            for before in [*self._history, *on_disk]
            if self._position.get(before.name, -1) <= position
            and self._same_series(before, outline)
        }
        return list(found.values())[-_COMPARED:]

    def _same_series(self, before: Outline, outline: Outline) -> bool:
        if before.name == outline.name:
            return True
        if FIXED in (before.name, outline.name):
            return False
        alike = names.template(before.name) == names.template(outline.name)
        return alike or names.template(names.base(outline.name)) in before.kinds

    def _later(self, save: Save) -> list[Save]:
        """Saves that the trainer began after this one, which shows that it was done with it."""
        start = self._position[save.name] + 1
        kinds = {names.template(path) for path in (save.name, *save.files)}
        at_rest = self._context.trainer == "unwatched"
        return [
            later
            for later in islice(self._groups.saves, start, start + _LOOK_AROUND)
            if later.files
            and later.beside == save.beside
            and names.template(later.name) in kinds
            and (at_rest or later.began >= save.ended)
        ]

    def _doubts(
        self, save: Save, outline: Outline, earlier: Sequence[Outline], pointing: Pointing
    ) -> Iterator[Problem]:
        later = self._later(save)
        lacking = shapes.lacking(save, earlier) if earlier and self._compares else {}
        # What the saves before and after it have, this one lost or never got.
        if holes := [key for key in lacking if any(self._has(s, key, outline) for s in later)]:
            yield from (lacking[key] for key in holes)
            return
        # Neither moving on nor exiting on this node shows that another has written its share.
        if lacking and (absent := shapes.absent_nodes(save, earlier)):
            yield Problem(f"it has nothing from node {min(absent)}", elsewhere=True)
        if self._context.trainer == "succeeded":
            return
        # Another node may be a whole save behind this one.
        if len(later) < (2 if self._context.nodes > 1 else 1):
            yield from self._unless_gone_for_good(save, lacking)
        if later:
            return
        yield from pointing.doubts
        yield from self._stale_markers(save, pointing)
        if self._heuristic:
            yield from self._unmarked(save, earlier)
        else:
            yield from markers.half_rewritten(save, self._context.stored.get(save.name, {}))

    def _has(self, save: Save, key: str, than: Outline) -> bool:
        paths = shapes.kinds_of(save).get(key, [])
        return len(paths) > (than.kinds[key].files if key in than.kinds else 0)

    def _unless_gone_for_good(self, save: Save, lacking: dict[str, Problem]) -> Iterator[Problem]:
        before = self._overwritten(save)
        if not (before and overwrites.repeated(save, self._evidence, before[-1])):
            restless = (
                path for marks in before for path in marks if self._evidence.past(path).restless
            )
            excused = {names.template(save.inner(path)) for path in restless}
            yield from (problem for key, problem in lacking.items() if key not in excused)

    def _stale_markers(self, save: Save, pointing: Pointing) -> Iterator[Problem]:
        tree, rules = self._evidence.tree, self._rules
        found = save.find(rules.marker) if rules.marker else []
        newest = [max(found, key=lambda path: tree[path].mtime_ns)] if found else []
        stored = self._context.stored.get(save.name, {})
        for path in [*newest, *pointing.markers]:
            yield from markers.stale(save, names.base(path), tree[path], rules, stored)

    def _overwritten(self, save: Save) -> list[overwrites.Marks]:
        """What was saved under this very name before."""
        before: list[overwrites.Marks] = [o.marks for o in self._history if o.name == save.name]
        if not before and (first := overwrites.first_seen(save, self._evidence)):
            return [first]
        return before[-_COMPARED - 1 :]

    def _unmarked(self, save: Save, earlier: Sequence[Outline]) -> Iterator[Problem]:
        before = self._overwritten(save)
        if before:
            yield from overwrites.torn(save, self._evidence, before)
        if not earlier and before:
            earlier = [shapes.outline_from(save, before[0])]
        if not earlier:
            yield from self._first(save)
        elif self._context.trainer != "unwatched":
            yield from shapes.short(save, self._evidence, earlier)
        else:
            cuts = shapes.short(save, self._evidence, earlier)
            yield from (problem for problem in cuts if problem.recheck_in is None)

    def _first(self, save: Save) -> Iterator[Problem]:
        """With no marker and nothing to compare with, only a living trainer's silence is left."""
        evidence, context = self._evidence, self._context
        seconds = quiet_seconds(self._rules)
        if not seconds and not has_marker(self._rules):
            self_evident = save.folder is None and all(
                evidence.contents(p).checked for p in save.files
            )
            seconds = 0 if self_evident or self._rules.require else QUIET_SECONDS
        if not seconds or context.trainer == "unwatched":
            return
        if context.nodes > 1:
            yield Problem(
                "it is the first save, so the trainer must move on to show that it is whole"
            )
            return
        paths = [*save.files, *(p for p in self._groups.temporary if evidence.tree[p].size)]
        wait = seconds - min(evidence.quiet_seconds(path) for path in paths)
        if wait > 0 and context.trainer == "running":
            yield Problem(f"it is the first save, so it must rest for {seconds} s", wait)
        elif wait > 0:
            yield Problem("it is the first save, and the trainer ended before it had rested")
