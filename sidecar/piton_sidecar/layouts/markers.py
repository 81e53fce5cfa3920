"""The conditions that a layout declares: markers, required files, and one file for each rank."""

import re
from collections.abc import Iterator, Mapping

from piton.config.layout import RankFiles, Rules
from piton_sidecar.disk.tree import FileStat
from piton_sidecar.layouts import names, records
from piton_sidecar.layouts.model import Evidence, Problem
from piton_sidecar.layouts.saves import Save


def unmet(save: Save, evidence: Evidence, rules: Rules, nodes: int) -> Iterator[Problem]:
    if rules.incomplete_marker and (found := save.find(rules.incomplete_marker)):
        yield Problem(f"{save.inner(found[0])} says that the save is under way")
    if rules.marker:
        markers = save.find(rules.marker)
        if not markers:
            yield Problem(f"the marker {rules.marker} is missing")
        elif (field := rules.marker_field) and not records.stated(evidence, markers[0], field):
            yield Problem(f"{save.inner(markers[0])} has no {field} yet")
    for glob in rules.require:
        if not save.find(glob):
            yield Problem(f"{glob} is missing", elsewhere=True)
    for rule in rules.per_rank:
        yield from _missing_ranks(save, evidence, rule, nodes)
    if rules.step and rules.checkpoints and save.step is not None:
        stated = records.value(save, evidence, rules.step)
        if isinstance(stated, int) and stated != save.step:
            yield Problem(f"{rules.step.file} is of step {stated}, not {save.step}")


def stale(
    save: Save, marker: str, written: FileStat, rules: Rules, stored: Mapping[str, FileStat]
) -> Iterator[Problem]:
    """A save under a name that was used before leaves the old marker in place until its end."""
    follows = save.find(*rules.marker_follows) if rules.marker_follows else save.state
    for path in follows:
        entry = save.files[path]
        gained = stored and path not in stored
        if entry.node == written.node and entry.mtime_ns > written.mtime_ns and not gained:
            yield Problem(f"{save.inner(path)} was written after {marker}, so that is an old one")
            return


def half_rewritten(save: Save, stored: Mapping[str, FileStat]) -> Iterator[Problem]:
    rewritten = save.rewritten(stored)
    if rewritten & save.state.keys():
        old = sorted(path for path in save.state if path in stored and path not in rewritten)
        if old:
            text = f"it is being saved again, and {save.inner(old[0])} is still the old one"
            yield Problem(text, elsewhere=all(save.files[path].node for path in old))


def counted(save: Save, evidence: Evidence, rules: Rules) -> set[str]:
    """Files whose number the save itself states, so that earlier saves need not be asked."""
    paths = {path for path in save.files if path.endswith(".distcp")}
    for rule in rules.per_rank:
        for found in _rank_sets(save, rule).values():
            if _rank_count(save, evidence, rule, found):
                paths.update(found)
    return paths


def _rank_sets(save: Save, rule: RankFiles) -> dict[str, dict[str, re.Match[str]]]:
    sets: dict[str, dict[str, re.Match[str]]] = {}
    pattern = re.compile(rule.files)
    for path in save.files:
        name = names.base(path)
        if (match := pattern.fullmatch(name)) and (match["rank"] or "").isdecimal():
            blank = f"{name[: match.start('rank')]}*{name[match.end('rank') :]}"
            sets.setdefault(names.join(names.parent(save.inner(path)), blank), {})[path] = match
    return sets


def _rank_count(
    save: Save, evidence: Evidence, rule: RankFiles, found: Mapping[str, re.Match[str]]
) -> int | None:
    named = next(iter(found.values())).groupdict().get("ranks") or ""
    if named.isdecimal():
        return int(named)
    stated = records.value(save, evidence, rule.count) if rule.count else None
    return stated if isinstance(stated, int) and stated > 0 else None


def _missing_ranks(
    save: Save, evidence: Evidence, rule: RankFiles, nodes: int
) -> Iterator[Problem]:
    for blank, found in _rank_sets(save, rule).items():
        ranks = {int(match["rank"]) for match in found.values()}
        count = _rank_count(save, evidence, rule, found)
        lowest = min(set(range(len(ranks) + 1)) - ranks)
        if lowest < (count or max(ranks) + 1):
            yield Problem(f"{blank} is missing for rank {lowest}", elsewhere=True)
        elif count is None and len(ranks) < nodes:
            yield Problem(f"{blank} has come from {len(ranks)} of {nodes} nodes", elsewhere=True)
        elif count is None and 1 < (seen := len({save.files[p].node for p in found})) < nodes:
            yield Problem(f"{blank} has come from {seen} of {nodes} nodes", elsewhere=True)
