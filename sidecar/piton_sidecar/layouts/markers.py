"""The conditions that a layout declares: markers, required files, and one file for each rank."""

import re
from collections.abc import Collection, Iterator, Mapping

from piton.config.layout import RankFiles, Rules
from piton_sidecar.disk.tree import FileStat
from piton_sidecar.layouts import names, records
from piton_sidecar.layouts.candidates import Candidate, Directory, Problem


def unmet(save: Candidate, directory: Directory, rules: Rules, nodes: int) -> Iterator[Problem]:
    if rules.marker:
        markers = save.find(rules.marker)
        if not markers:
            yield Problem(f"the marker {rules.marker} is missing")
        elif markers[0].endswith(".json") and records.is_malformed(directory, markers[0]):
            yield Problem(f"{save.inner(markers[0])} is not valid JSON")
        elif (field := rules.marker_field) and not records.stated(directory, markers[0], field):
            yield Problem(f"{save.inner(markers[0])} has no {field} yet")
    for glob in rules.require:
        if not save.find(glob):
            yield Problem(f"{glob} is missing", elsewhere=True)
    for rule in rules.per_rank:
        yield from _missing_ranks(save, directory, rule, nodes)
    if rules.step and rules.checkpoints and save.step is not None:
        stated = records.value(save, directory, rules.step)
        if isinstance(stated, int) and stated != save.step:
            yield Problem(f"{rules.step.file} is of step {stated}, not {save.step}")


def stale(
    save: Candidate, marker: str, written: FileStat, rules: Rules, exempt: Collection[str]
) -> Iterator[Problem]:
    """A save under a name that was used before leaves the old marker in place until its end."""
    follows = save.find(*rules.marker_follows) if rules.marker_follows else save.state
    for path in follows:
        stat = save.files[path]
        if stat.node == written.node and stat.mtime_ns > written.mtime_ns and path not in exempt:
            yield Problem(f"{save.inner(path)} was written after {marker}, so that is an old one")
            return


def counted(save: Candidate, directory: Directory, rules: Rules) -> set[str]:
    """Files whose number the save itself states, so that earlier saves need not be asked."""
    paths = {path for path in save.files if path.endswith(".distcp")}
    for rule in rules.per_rank:
        for found in _rank_sets(save, rule).values():
            if _rank_count(save, directory, rule, found):
                paths.update(found)
    return paths


def _rank_sets(save: Candidate, rule: RankFiles) -> dict[str, dict[str, re.Match[str]]]:
    sets: dict[str, dict[str, re.Match[str]]] = {}
    pattern = re.compile(rule.files)
    for path in save.files:
        name = names.base(path)
        if (match := pattern.fullmatch(name)) and (match["rank"] or "").isdecimal():
            blank = f"{name[: match.start('rank')]}*{name[match.end('rank') :]}"
            sets.setdefault(names.join(names.parent(save.inner(path)), blank), {})[path] = match
    return sets


def _rank_count(
    save: Candidate, directory: Directory, rule: RankFiles, found: Mapping[str, re.Match[str]]
) -> int | None:
    named = next(iter(found.values())).groupdict().get("ranks") or ""
    if named.isdecimal():
        return int(named)
    stated = records.value(save, directory, rule.count) if rule.count else None
    return stated if isinstance(stated, int) and stated > 0 else None


def _missing_ranks(
    save: Candidate, directory: Directory, rule: RankFiles, nodes: int
) -> Iterator[Problem]:
    for blank, found in _rank_sets(save, rule).items():
        ranks = {int(match["rank"]) for match in found.values()}
        count = _rank_count(save, directory, rule, found)
        lowest = min(set(range(len(ranks) + 1)) - ranks)
        if lowest < (count or max(ranks) + 1):
            yield Problem(f"{blank} is missing for rank {lowest}", elsewhere=True)
        elif count is None and len(ranks) < nodes:
            yield Problem(f"{blank} has come from {len(ranks)} of {nodes} nodes", elsewhere=True)
        elif count is None and 1 < (seen := len({save.files[p].node for p in found})) < nodes:
            yield Problem(f"{blank} has come from {seen} of {nodes} nodes", elsewhere=True)
