"""Brings one save's candidate, problems and labels up to date."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts import names, needs, patterns, pointers, records
from piton_sidecar.layouts.candidates import Candidate, Problem
from piton_sidecar.layouts.counters import Strength
from piton_sidecar.layouts.judge import POLL_SECONDS, Judge
from piton_sidecar.layouts.labels import Label, Labeller
from piton_sidecar.layouts.logged import Moment
from piton_sidecar.layouts.members import Members
from piton_sidecar.layouts.saves import Save
from piton_sidecar.layouts.scratch import Scratch


class Verdicts:
    def __init__(
        self, members: Members, scratch: Scratch, saves: Sequence[Save], logs: Collection[str]
    ) -> None:
        self._members, self._scratch, self._saves, self._logs = members, scratch, saves, logs
        self._links: set[str] = set()

    def see_pointer(self, path: str, stat: FileStat) -> None:
        if stat.kind == "link":
            self._links.add(path)

    @staticmethod
    def owns_folder(save: Save, label: Label, labeller: Labeller) -> bool:
        """A folder with a date or a bare number may be a whole run's, unless it has the marker."""
        return label.strength >= Strength.STEP or any(
            part.label.root == label.root and labeller.is_marker(part.first.path)
            for part in save.parts.values()
        )

    def update(self, save: Save, judge: Judge, idle_since: float, *, confirm: bool) -> None:
        """Without `confirm`, only the proofs are looked for."""
        history, directory = judge.history, judge.directory
        if not save.learned:
            save.known = frozenset(series for series in save.parts if history.samples(series))
            main = [part.label.series for part in patterns.split(save)[0]]
            save.usual = history.usual(main, ("part", "trailing"))
        inherited = self._inherited(save, judge)
        candidate = patterns.candidate_of(save, inherited, directory, judge.labeller, history)
        gone = [path for path, stat in candidate.files.items() if not directory.has(path, stat)]
        if not gone:
            save.proofs = self._examine(save, candidate, judge)
            save.candidate = candidate
        elif save.candidate is None or not _same_files(save.candidate.files, candidate.files):
            seen_whole = all(part.whole.keys() == part.files.keys() for part in save.parts.values())
            save.proofs = [] if seen_whole and not judge.labeller.has_marker else None
            earlier = save.candidate or candidate
            save.candidate = replace(candidate, step=earlier.step, metrics=earlier.metrics)
        if not confirm:
            return
        problems = list(save.proofs or ())
        if gone and (save.proofs is None or not save.successor):
            problems.append(Problem(f"{candidate.inner(gone[0])} was deleted or overwritten"))
        if all(problem.elsewhere and judge.nodes > 1 for problem in problems):
            problems += self._doubts(save, save.candidate, judge, idle_since)
        complete_here = all(problem.elsewhere and judge.nodes > 1 for problem in problems)
        if complete_here and (save.complete is None or not gone):
            save.complete = save.candidate
        extra = patterns.split(save)[1]
        unsettled = judge.is_settled(save, extra) if extra else None
        save.unsettled = {path for part in extra for path in part.files} if unsettled else set()
        save.problems = problems + ([unsettled] if unsettled and not problems else [])

    def _inherited(self, save: Save, judge: Judge) -> Tree:
        found: Tree = {}
        roots = {part.label.root: part.label for part in save.parts.values() if part.label.root}
        for label in roots.values():
            member = self._members.find(label)
            if member and member.save is save and self.owns_folder(save, label, judge.labeller):
                paths = member.paths - self._scratch.present.keys()
                found |= {path: judge.directory.tree[path] for path in paths}
        return {path: stat for path, stat in found.items() if stat.kind != "dir"}

    def _examine(self, save: Save, candidate: Candidate, judge: Judge) -> list[Problem]:
        """Gives the proofs, and labels the candidate while its files can still be read."""
        rules, directory = judge.labeller.rules, judge.directory

        def position(wanted: str | int) -> int | None:
            for other in reversed(self._saves):
                for label in (part.label for part in other.parts.values()):
                    near = label.root and names.parent(label.name) == candidate.beside
                    if near and wanted in (names.base(label.name), label.counter.step):
                        return other.number - save.number
            return None

        pointing = pointers.declared(candidate, rules.pointers, directory, position, self._links)
        proofs = [*judge.proofs(save, candidate, pointing.markers), *pointing.problems]
        proofs += self._scratch.proofs(save)
        wanted = set(pointing.needs)
        if rules.needs:
            wanted.update(
                needs.needed(candidate, directory, rules.needs, self._earlier(save, judge))
            )
        candidate.pointers, candidate.needs = (
            pointing.made,
            tuple(sorted(wanted - {candidate.name})),
        )
        logs = () if proofs and judge.nodes == 1 else self._logs  # They may be long.
        moment = Moment(save.began, save.ended, save.after)
        candidate.step, candidate.metrics = records.step_and_metrics(
            candidate, directory, rules, logs, moment
        )
        if candidate.step is None:
            candidate.step = save.announced_step
        known = save.complete or save.stored
        if known and _same_files(known.state, candidate.state):  # Its logs may be gone by now.
            candidate.step = candidate.step if known.step is None else known.step
            candidate.metrics = {**known.metrics, **candidate.metrics}
        return proofs

    def _earlier(self, save: Save, judge: Judge) -> dict[str, bool]:
        rule = judge.labeller.rules.needs
        if not (rule and (rule.mentioned or rule.siblings or rule.other_directories)):
            return {}
        members = (each for family in self._members.families.values() for each in family.values())
        earlier = [each for each in members if each.save and each.number < save.number]
        return {
            each.label.name: bool(each.save and each.save.complete)
            for each in sorted(earlier, key=lambda each: each.number)
        }

    def _doubts(
        self, save: Save, candidate: Candidate, judge: Judge, idle_since: float
    ) -> list[Problem]:
        found = judge.doubts(save, candidate, idle_since)
        if not (save.moved_on or save.announced or judge.trainer == "succeeded"):
            found += [*self._scratch.doubts(save), *self._lagging_pointers(save, judge)]
        return [*found, *self._open_siblings(save, candidate, judge)]

    def _lagging_pointers(self, save: Save, judge: Judge) -> Iterator[Problem]:
        """At rest, only a script's own pointer shows that the newest save had not ended."""
        index = self._saves.index(save) if save is self._saves[-1] else 0
        before = self._saves[index - 1] if index and judge.labeller.is_heuristic else None
        for part in before.trailing.values() if before and before.candidate else ():
            for path, stat in part.files.items():
                if before and names.may_point(path, stat) and judge.directory.has(path, stat):
                    named = {*pointers.mentions(judge.directory, path)}
                    if names.base(before.name) in named and before.name != save.name:
                        yield Problem(f"{path} still names {before.name}")

    def _open_siblings(self, save: Save, candidate: Candidate, judge: Judge) -> Iterator[Problem]:
        """Without Lightning's last.ckpt, a resumed run would start from step 0."""
        for other in self._saves[-3:]:
            torn = other is not save and other.proofs and not (other.complete or other.successor)
            if torn and needs.is_sibling(candidate, other.name, judge.labeller.rules.needs):
                text = f"it needs {names.base(other.name)}, which is incomplete"
                yield Problem(text, 5 * POLL_SECONDS if judge.trainer == "running" else None)


def _same_files(first: Tree, second: Tree) -> bool:
    return first.keys() == second.keys() and all(
        stat.version == second[path].version for path, stat in first.items()
    )
