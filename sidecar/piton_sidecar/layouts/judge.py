"""Whether a save is complete.

A proof, such as a cut-off file or a missing marker, always blocks it. A doubt, such as a file that
earlier saves had, blocks it only until the trainer begins the next save or exits with 0.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from piton.run.entry import FIXED_NAME
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.formats.contents import CHANGING, EMPTY, OPEN
from piton_sidecar.layouts import markers, names, replay, shards
from piton_sidecar.layouts.candidates import Candidate, Directory, Problem, TrainerState
from piton_sidecar.layouts.history import History
from piton_sidecar.layouts.labels import QUIET_SECONDS, Labeller, Rank
from piton_sidecar.layouts.patterns import split
from piton_sidecar.layouts.saves import TICK_SECONDS, Part, Save

POLL_SECONDS = 0.1
SETTLE_SECONDS = 1.0
"""A trainer that lives this long after a file was closed did not close it by dying."""


@dataclass(frozen=True)
class Judge:
    directory: Directory
    labeller: Labeller
    history: History
    trainer: TrainerState
    now: float
    nodes: int = 1

    def proofs(self, save: Save, candidate: Candidate, marks: list[str]) -> list[Problem]:
        """`marks`: the declared pointers that name this very save."""
        rules, directory = self.labeller.rules, self.directory
        if not candidate.files:
            return [Problem("it has no files yet")]
        found = [
            *self._flaws(save, candidate),
            *markers.unmet(candidate, directory, rules, self.nodes),
            *shards.missing(candidate, directory),
        ]
        if not save.state() and (save.rewrites or self.history.main_rank >= Rank.OCCASIONAL):
            before = save.rewrites.state() if save.rewrites else _usual_state(save)
            found += [Problem("it has no new weights yet")] if before and not found else []
        # What a callback adds after the marker does not make the marker an old one.
        added = {
            path
            for part in save.parts.values()
            if part.late or (save.known and part.label.series not in save.known)
            for path in part.files
        }
        own = candidate.find(rules.marker) if rules.marker else []
        for path in [*sorted(own, key=lambda path: directory.tree[path].mtime_ns)[-1:], *marks]:
            found += markers.stale(candidate, names.base(path), directory.tree[path], rules, added)
        return found

    def doubts(self, save: Save, candidate: Candidate, idle_since: float) -> list[Problem]:
        """`idle_since`: when the trainer last wrote anything that may belong to the save."""
        if save.announced:
            return []
        lacking = self._lacking(save)
        later = {p.label.series for p in save.successor.parts.values()} if save.successor else ()
        # What the saves before and after it have, this one never got.
        if holes := [
            problem
            for series, problem in lacking.items()
            if series in later or (save.successor and self.is_overwritten(series, save))
        ]:
            return holes
        if save.moved_on or self.trainer == "succeeded":
            return []
        found = [*lacking.values(), *self._half_rewritten(save, candidate)]
        if self.labeller.is_heuristic:
            found += [*self._out_of_order(save), *self._short(save)]
            found += self._unrested(save, candidate, idle_since) if not found else ()
        return found

    def is_overwritten(self, path: str, save: Save) -> bool:
        """Whether state with a fixed name is of a later save, and may have had one's version."""
        stat = self.directory.tree.get(path)
        if stat is None or self.labeller.rank(path, stat) < Rank.STATE or path in save.parts:
            return False
        return replay.written_ns(stat) / 1e9 > save.ended

    def with_shares(self, save: Save, candidate: Candidate, shares: Tree) -> list[Problem]:
        """What is still wrong when the other nodes' files are added to this one's."""
        union = Candidate(candidate.name, {**candidate.files, **shares}, candidate.folder)
        union.step = candidate.step
        directory = replace(self.directory, tree={**union.files})
        found = [
            *markers.unmet(union, directory, self.labeller.rules, self.nodes),
            *shards.missing(union, directory),
        ]
        if self.labeller.rules.compare_with_earlier is False:
            return found
        counts = count_shares(shares, markers.counted(union, directory, self.labeller.rules))
        for name, usual in self.history.usual_shares().items():
            if counts.get(name, 0) < usual:
                lapses = self.trainer == "succeeded" or (
                    save.successor is not None and save.successor.moved_on
                )
                # Neither moving on nor exiting here shows that another node has written its share.
                if name.startswith("node ") or not lapses:
                    found.append(Problem(f"it lacks the usual files of {name}", elsewhere=True))
        # Fixed names are saved by node 0 alone, or else refused.
        unsure = self.labeller.is_heuristic and not (candidate.name == FIXED_NAME and save.known)
        ended = save.moved_on or save.announced or self.trainer == "succeeded"
        if unsure and not self.history.shares and not ended:
            found.append(Problem("it is the first save, so the trainer must begin the next one"))
        return found

    def is_settled(self, save: Save, extra: list[Part]) -> Problem | None:
        """Whether files that only came with a save, such as best.pt, are all there."""
        paths = [path for part in extra for path in part.files if path not in save.vanished]
        if flawed := [path for path in paths if self.directory.contents(path).flaw]:
            return Problem(f"{flawed[0]} is not whole", 5 * POLL_SECONDS)
        if save.successor or save.announced or self.trainer in ("succeeded", "unwatched"):
            return None
        series = {part.label.series for part in extra}
        usual = self.history.usual(series, ("part", "optional"))
        lacking = [name for name in usual if names.is_occasional(name) and name not in save.parts]
        wait = QUIET_SECONDS - (self.now - save.touched_at)
        if (series <= save.known and not lacking) or wait <= 0:
            return None
        return Problem("more may follow it", wait if self.trainer == "running" else None)

    def _flaws(self, save: Save, candidate: Candidate) -> Iterator[Problem]:
        for path in sorted(candidate.files):
            contents, inner = self.directory.contents(path), candidate.inner(path)
            flaw = contents.flaw
            if flaw is None or (flaw == EMPTY and self._meant_empty(save, candidate, path)):
                continue
            if flaw in (OPEN, CHANGING):
                if not (names.is_appended(path) or contents.is_database):
                    yield Problem(f"{inner} {flaw}", POLL_SECONDS)
            else:
                yield Problem(f"{inner} {flaw}", SETTLE_SECONDS if contents.unreadable else None)

    def _meant_empty(self, save: Save, candidate: Candidate, path: str) -> bool:
        """A marker may be empty; so may a file that was before, or that the trainer left so."""
        rules, is_state = self.labeller.rules, path in candidate.state
        if self.labeller.is_marker(path):
            return not (rules.compare_with_earlier or rules.checkpoints or is_state)
        if usages := save.usual.get(self.labeller.label(path).series):
            return usages[-1].size == 0
        marked = rules.marker and not rules.compare_with_earlier and candidate.find(rules.marker)
        return not is_state and bool(self.trainer == "succeeded" or save.moved_on or marked)

    def _lacking(self, save: Save) -> dict[str, Problem]:
        compare, heuristic = self.labeller.rules.compare_with_earlier, self.labeller.is_heuristic
        if not (heuristic if compare is None else compare):
            return {}
        found = {}
        for series, usages in save.usual.items():
            trails = usages[-1].role == "trailing"
            once = len(usages) == 1 and names.is_settings(series)
            sporadic = names.is_appended(series) or names.is_occasional(series) or once
            if series in save.frequent or (trails and (sporadic or not heuristic)):
                continue
            part = save.parts.get(series) or save.trailing.get(series)
            leading = save.leading.get(series)
            if leading and not part:
                again = leading.ended > save.ended  # It was written before and after the weights.
                part = leading if not trails or again or save.has_root(leading.label.root) else None
            # mmengine saves the same name again at once, when it has found a new best.
            if not part and trails and save.rewrites and save.began - save.after < SETTLE_SECONDS:
                part = save.rewrites.trailing.get(series)
            files, usual = len(part.files) if part else 0, min(each.files for each in usages)
            if not files:
                found[series] = Problem(f"it lacks {series}, which earlier saves had")
            elif files < usual:
                text = f"it has {files} of {series}, and earlier saves had {usual}"
                found[series] = Problem(text)
        return found

    def _half_rewritten(self, save: Save, candidate: Candidate) -> Iterator[Problem]:
        if save.rewrites and not self.labeller.is_heuristic and (written := save.state()):
            before = save.rewrites.state()
            for path in sorted(candidate.state.keys() & before.keys() - written.keys())[:1]:
                inner = candidate.inner(path)
                yield Problem(f"it is being saved again, and {inner} is still the old one")

    def _out_of_order(self, save: Save) -> Iterator[Problem]:
        """A file that was never seen whole may have been written for a later save meanwhile."""
        history, parts = self.history, [p for p in save.parts.values() if not p.label.root]
        if len(parts) < 2:
            return
        first, last = min(parts, key=lambda p: p.ended), max(parts, key=lambda p: p.ended)
        one, other, gap = first.label.series, last.label.series, last.ended - first.ended
        usual = [
            abs(each.usage[one].ended - each.usage[other].ended)
            for each in history.samples(one)
            if each.wrote(other)
        ]
        far = gap > (history.pause / 2 if history.pause else SETTLE_SECONDS)
        unseen = bool(usual) and first.first.look == last.first.look and gap > 2 * TICK_SECONDS
        reversed_order = history.precedes(other, one) and (far or unseen)
        spread = unseen and gap > max(0.5, 4 * max(usual)) and not history.precedes(one, other)
        if reversed_order or spread:
            yield Problem(f"{last.first.path} was saved again, and {first.first.path} not yet")

    def _short(self, save: Save) -> Iterator[Problem]:
        """In an unknown format only the size shows a cut, and a killed trainer closes its files."""
        for part in (*split(save)[0], *save.trailing.values()):
            series, size = part.label.series, sum(stat.size for stat in part.files.values())
            sizes = [usage.size for usage in save.usual.get(series, ())]
            unproved = [
                path
                for path in part.files
                if not (part.whole.get(path) or path.endswith(".distcp"))
            ]
            if not sizes or not unproved or size == sizes[-1] or part.first.stat.kind == "link":
                continue
            is_state = any(names.is_state(path, part.files[path]) for path in unproved)
            written_at_once = max(sizes) <= names.SMALL and not is_state
            if names.is_appended(series) or (written_at_once and (size or not min(sizes))):
                continue
            floor = min(sizes) if len(sizes) > 1 and len(set(sizes)) == 1 else 0.9 * min(sizes)
            text = f"{series} has {size:,} bytes, against {sizes[-1]:,} before, and may be cut off"
            wait = SETTLE_SECONDS - (self.now - save.touched_at)
            if size < floor:
                yield Problem(text)
            elif wait > 0 and self.trainer in ("running", "gone"):
                yield Problem(text, wait if self.trainer == "running" else None)

    def _unrested(self, save: Save, candidate: Candidate, idle_since: float) -> Iterator[Problem]:
        """With no marker and nothing to compare with, only a living trainer's silence is left."""
        labeller, main = self.labeller, split(save)[0]
        known = [part.rank for part in main if part.label.series in save.known]
        if known and max(known) >= save.rank and not save.unsure_start:
            return
        has_rested = save.complete and save.complete.state.keys() == candidate.state.keys()
        if has_rested or self.trainer in ("unwatched", "stopped"):
            return
        seconds = labeller.quiet_seconds
        if not seconds and not labeller.has_marker:
            proved = all(part.whole.get(path) for part in main for path in part.files)
            self_evident = (candidate.folder is None and proved) or labeller.rules.require
            seconds = 0 if self_evident else QUIET_SECONDS
        wait = seconds - (self.now - idle_since)
        if seconds and wait > 0 and self.trainer == "running":
            yield Problem(f"no earlier save was like it, so it must rest for {seconds} s", wait)
        elif seconds and wait > 0:
            yield Problem("no earlier save was like it, and the trainer ended before it had rested")


def _usual_state(save: Save) -> list[str]:
    """Declared checkpoints may have none: a small trainer's whole state fits in a JSON file."""
    typical = {
        series: FileStat("file", usages[-1].size // max(1, usages[-1].files), 0)
        for series, usages in save.usual.items()
    }
    return [series for series, stat in typical.items() if names.is_state(series, stat)]


def count_shares(shares: Tree, uncounted: set[str]) -> Mapping[str, int]:
    """How many files of each series the other nodes wrote, and which of them wrote any."""
    counts = Counter(
        names.template(path)
        for path, stat in shares.items()
        if stat.kind != "dir"
        and not (path in uncounted or names.is_occasional(path) or names.is_media(path))
    )
    nodes = {stat.node for path, stat in shares.items() if stat.kind != "dir"}
    return {**counts, **{f"node {rank}": 1 for rank in nodes}}
