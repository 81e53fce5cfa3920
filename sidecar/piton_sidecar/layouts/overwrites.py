"""Files that are overwritten in place: a new model.pt must never go with an old optimizer.pt.

Between saves, the files' mtimes stand in the order of writing. During a save they do not.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise

from piton_sidecar.layouts import names
from piton_sidecar.layouts.model import Evidence, Problem
from piton_sidecar.layouts.saves import Save
from piton_sidecar.layouts.shapes import Mark, ends

Marks = Mapping[str, Mark]

_JITTER_NS = 20_000_000
_REST_SECONDS = 5.0
_UNKNOWN_SIZE = -1


def first_seen(save: Save, evidence: Evidence) -> Marks | None:
    """The first save as it was watched, if the trainer has begun to overwrite it."""
    if not any(evidence.past(path).replaced for path in save.principal):
        return None
    pasts = {path: evidence.past(path) for path in save.files}
    # A file may have been overwritten before it was first seen, but its birth keeps its place.
    order = sorted(pasts, key=lambda path: (pasts[path].born_ns, pasts[path].appeared_ns))
    times = sorted(past.appeared_ns for past in pasts.values())
    marks = {}
    for path, time in zip(order, times, strict=True):
        first = pasts[path].first
        marks[path] = Mark(time, first.size if first else _UNKNOWN_SIZE, save.files[path].node)
    return ends(marks, save.state)


def repeated(save: Save, evidence: Evidence, last: Marks) -> bool:
    """Whether the trainer has moved on from a save that came after `last`, and that had rested."""
    return any(
        version.mtime_ns > last[path].mtime_ns and version.quiet_seconds >= _REST_SECONDS
        for path in save.principal.keys() & last.keys()
        for version in evidence.past(path).replaced
    )


def torn(save: Save, evidence: Evidence, earlier: Sequence[Marks]) -> Iterator[Problem]:
    last = earlier[-1]
    paths = sorted((path for path in last if path in save.files), key=lambda p: (last[p], p))
    changed = {path for path in paths if save.files[path].mtime_ns != last[path].mtime_ns}
    for first, second in combinations(paths, 2):
        if first in changed or second in changed:
            pair = _Pair(save, evidence, earlier, first, second)
            if problem := pair.problem(first in changed, second in changed):
                yield problem
                return


class _Pair:
    """Two files, in the order in which the last save wrote them."""

    def __init__(
        self, save: Save, evidence: Evidence, earlier: Sequence[Marks], first: str, second: str
    ) -> None:
        self._save, self._evidence, self._last = save, evidence, earlier[-1]
        self._first, self._second = first, second
        times = [
            (m[first].mtime_ns, m[second].mtime_ns) for m in earlier if first in m and second in m
        ]
        self._gaps = [b - a for a, b in times]
        self._one_clock = save.files[first].node == save.files[second].node
        self._ordered = self._one_clock and min(self._gaps) >= 0 < max(self._gaps)
        self._together = all((a == c) == (b == d) for (a, b), (c, d) in pairwise(times))

    def problem(self, first_changed: bool, second_changed: bool) -> Problem | None:
        first, second = self._first, self._second
        if first_changed and second_changed:
            return self._out_of_order() if self._one_clock else None
        new, old = (first, second) if first_changed else (second, first)
        # An earlier file that stays as it is may be written only once, like a configuration.
        if self._ordered:
            regular = old in self._save.state and len(self._gaps) > 1 and self._together
            awaited = first_changed or regular
        else:
            awaited = self._together
        if not awaited or self._saved_twice_without(new, old):
            return None
        return self._problem(new, old)

    def _saved_twice_without(self, new: str, old: str) -> bool:
        entry = self._save.files[old]
        since = max(self._last[new].mtime_ns, min(entry.mtime_ns, entry.ctime_ns or entry.mtime_ns))
        return any(version.mtime_ns > since for version in self._evidence.past(new).replaced)

    def _out_of_order(self) -> Problem | None:
        first, second = self._first, self._second
        gap = self._save.files[second].mtime_ns - self._save.files[first].mtime_ns
        if self._ordered:
            if gap >= 0:
                return None
        elif not self._together or abs(gap) <= 2 * max(map(abs, self._gaps)) + _JITTER_NS:
            return None
        new, old = (first, second) if gap < 0 else (second, first)
        # Ranks finish in any order, and a script can change. Were the save torn, the gap would be
        # the time between saves; the files would not then rest for several times as long.
        side_by_side = names.is_part(first) or names.is_part(second)
        if not side_by_side and not self._rested_so_before(new, old):
            return self._problem(new, old)
        wait = max(_REST_SECONDS, 4 * abs(gap) / 1e9) - self._evidence.quiet_seconds(new)
        return self._problem(new, old)._replace(recheck_in=wait) if wait > 0 else None

    def _rested_so_before(self, new: str, old: str) -> bool:
        """Whether the save before had this order too, and lay far longer than a save takes."""
        news, olds = self._evidence.past(new).replaced, self._evidence.past(old).replaced
        if not news or not olds or olds[-1].mtime_ns <= self._last[old].mtime_ns:
            return False
        gap = news[-1].mtime_ns - olds[-1].mtime_ns
        rest = self._save.files[old].mtime_ns - news[-1].mtime_ns
        return gap >= 0 and rest >= max(
            _REST_SECONDS * 1e9, 4 * gap, *(4 * abs(g) for g in self._gaps)
        )

    def _problem(self, new: str, old: str) -> Problem:
        text = f"{self._save.inner(new)} was saved again, and {self._save.inner(old)} not yet"
        return Problem(text, elsewhere=bool(self._save.files[old].node))
