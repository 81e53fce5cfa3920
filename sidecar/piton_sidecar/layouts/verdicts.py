"""From a directory's listing to its checkpoints, each with a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from piton.config.layout import Layout, Rules
from piton.run.names import parents
from piton_sidecar.disk.tree import FileStat
from piton_sidecar.layouts import conventions, grouping, markers, names, needs, records, shapes
from piton_sidecar.layouts.evidence import CHANGING, OPEN
from piton_sidecar.layouts.grouping import Groups
from piton_sidecar.layouts.judge import POLL_SECONDS, Judge, has_marker, quiet_seconds
from piton_sidecar.layouts.model import Context, Evidence, Survey, Unit
from piton_sidecar.layouts.pointers import Pointers
from piton_sidecar.layouts.presets import GENERIC, presets, suspects
from piton_sidecar.layouts.saves import FIXED, Save
from piton_sidecar.layouts.shapes import Outline

RULES = "rules"

CAVEAT = (
    "no file marks the end of a save, so a checkpoint counts as complete when it looks like those "
    "before it, and the first when it has rested. To be certain, write a file such as DONE last "
    "and name it in layout.rules.marker or --marker"
)


def survey(evidence: Evidence, layout: Layout, context: Context) -> Survey:
    if not evidence.tree:
        return Survey(RULES if layout.rules else layout.preset.replace("auto", GENERIC))
    history = [outline for shape in context.history if (outline := shapes.decode(tuple(shape)))]
    name, rules, groups = _choose(evidence, layout, context, history)
    _put_in_order(groups.saves, context)
    pointers = Pointers(evidence, rules, groups, history[-1].pointers if history else ())
    loose = sorted(groups.rest.keys() - pointers.paths)
    linked = pointers.linked(loose)
    judge = Judge(evidence, rules, context, groups, history)
    units: dict[str, Unit] = {}
    for save in groups.saves:
        pointing = pointers.towards(save)
        counted = markers.counted(save, evidence, rules)
        outline = shapes.outline_of(save, name, context.nodes, counted, pointing.made)
        problems = judge.problems(save, outline, pointing)
        wanted = {*pointing.needs, *linked}
        wanted.update(needs.needed(save, evidence, rules.needs, units) if rules.needs else ())
        step = records.step(save, evidence, rules)
        waits = [problem.recheck_in for problem in problems if problem.recheck_in is not None]
        units[save.name] = Unit(
            name=save.name,
            paths=frozenset(save.entries),
            problems=tuple(dict.fromkeys(problem.text for problem in problems)),
            step=step,
            metrics=records.metrics(save, evidence, rules, step),
            needs=tuple(
                sorted(n for n in wanted if n in units or _only_stored(n, evidence, context))
            ),
            pointers=pointing.made,
            shape=outline.encode(),
            recheck_in=min(waits, default=None),
            lacks_only_shares=bool(problems) and all(problem.elsewhere for problem in problems),
        )
    _await_siblings(units, groups.saves, rules, context)
    writing = any(evidence.flaw(path) in (OPEN, CHANGING) for path in loose)
    return Survey(
        layout=name,
        units=list(units.values()),
        loose=frozenset(loose),
        logs=frozenset(groups.logs),
        pointers=frozenset(pointers.paths),
        caveat=CAVEAT if units and quiet_seconds(rules) else None,
        recheck_in=5 * POLL_SECONDS if writing else None,
    )


def share(tree: Mapping[str, FileStat], layout: Layout, detected: str, name: str) -> frozenset[str]:
    """The paths on this node that belong to the checkpoint that node 0 announced.

    `detected` is node 0's `Survey.layout`, since this node's files alone may not show it.
    """
    rules = layout.rules or presets().get(detected, presets()[GENERIC]).rules
    rest = grouping.set_aside(tree, rules).rest
    inside = {path for path in rest if f"{path}/".startswith(f"{name}/")}
    if rules.checkpoints:
        saves = grouping.by_pattern(rest, rules.checkpoints, frozenset(parents(name)))
        return frozenset(inside.union(*(save.entries for save in saves if save.name == name)))
    if name == FIXED:
        return frozenset(path for path in rest if not names.lies_in(path, names.LOGS))
    return frozenset(inside | conventions.same_number(rest, name))


def _choose(
    evidence: Evidence, layout: Layout, context: Context, history: Sequence[Outline]
) -> tuple[str, Rules, Groups]:
    def apply(name: str) -> tuple[str, Rules, Groups]:
        rules = layout.rules or presets()[name].rules
        return name, rules, grouping.group(evidence, rules, context, history)

    if layout.rules or layout.preset != "auto":
        return apply(RULES if layout.rules else layout.preset)
    before = next((outline.layout for outline in reversed(history) if outline.name != FIXED), None)
    found = suspects(evidence.tree)
    # While the only save is being replaced, the signs may be gone.
    if before in presets() and not quiet_seconds(presets()[before].rules):
        signs = [clue for clue in found if clue[1]]
        place = list(presets()).index
        found = sorted([*signs, (before, True)], key=lambda clue: place(clue[0]))
    for name, sure in found:
        _, rules, groups = apply(name)
        disproved = context.trainer == "succeeded" or before not in (None, name)
        if _fits(rules, groups) and (sure or not (disproved or _moved_on(evidence, groups))):
            return name, rules, groups
    return apply(GENERIC)


def _moved_on(evidence: Evidence, groups: Groups) -> bool:
    begun = [save for save in groups.saves if save.files]
    return len(begun) > 1 or any(evidence.past(path).first for s in begun for path in s.state)


def _fits(rules: Rules, groups: Groups) -> bool:
    if not groups.saves:  # The first may still be under a temporary name.
        has_state = any(names.is_state(path, entry) for path, entry in groups.rest.items())
        return bool(groups.temporary) and not has_state
    # A script's own last.ckpt is no Lightning checkpoint if its optimizer is saved apart.
    return has_marker(rules) or not rules.checkpoints or not conventions.has_optimizer(groups.rest)


def _put_in_order(saves: list[Save], context: Context) -> None:
    """By time, since numbers can start again. A copied directory has only its numbers to go by."""
    if context.trainer == "unwatched" and all(save.order is not None for save in saves):
        saves.sort(key=lambda save: (save.order, save.began, save.name))
    else:
        saves.sort(key=lambda save: (save.began, save.order is None, save.order, save.name))


def _only_stored(name: str, evidence: Evidence, context: Context) -> bool:
    return name in context.stored and name not in evidence.tree


def _await_siblings(
    units: dict[str, Unit], saves: list[Save], rules: Rules, context: Context
) -> None:
    """Without Lightning's last.ckpt, a resumed run would start from step 0."""
    if not (rules.needs and rules.needs.siblings):
        return
    for sibling in [unit for unit in units.values() if unit.problems]:
        for save in saves:
            unit, stored = units[save.name], context.stored.get(save.name)
            unchanged = stored and not save.rewritten(stored)
            if (
                not unit.problems
                and not unchanged
                and needs.is_sibling(save, sibling.name, rules.needs)
            ):
                problem = f"it needs {names.base(sibling.name)}, which is incomplete"
                units[save.name] = replace(unit, problems=(problem,), recheck_in=sibling.recheck_in)
