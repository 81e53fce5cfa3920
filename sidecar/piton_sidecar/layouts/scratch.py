"""Files that come and go within a save. While one is there, that save is under way."""

from collections.abc import Collection, Iterator

from piton_sidecar.layouts import names
from piton_sidecar.layouts.candidates import Problem
from piton_sidecar.layouts.history import History
from piton_sidecar.layouts.labels import QUIET_SECONDS, Labeller, Rank
from piton_sidecar.layouts.saves import Part, Save, Write

_MARKER_SECONDS = 0.3
"""Rotation deletes a save's files within this time, and a marker goes by itself."""
_MARKER_BYTES = 1024


class Scratch:
    def __init__(self, labeller: Labeller, history: History) -> None:
        self._labeller, self._history = labeller, history
        self.present: dict[str, Write] = {}
        self._lasting: set[str] = set()

    def takes(self, write: Write) -> bool:
        series = write.label.series
        hinted = names.says_in_progress(write.path, write.stat) and series not in self._lasting
        if hinted or series in self._history.transient or self._is_declared(write.path):
            self.present[write.path] = write
        return write.path in self.present

    def came_and_went(self, path: str, last: Save | None, written: Collection[str]) -> None:
        """Between two looks. If they are far apart, rotation can do that to a save's own files."""
        if not self._labeller.temporary_part(path):
            series = self._labeller.label(path).series
            known = self._history.role(series) or (last and series in last.parts)
            if not (known or any(self._labeller.label(p).series == series for p in written)):
                self._history.transient.add(series)
            self._labeller.forget(path)

    def proofs(self, save: Save) -> Iterator[Problem]:
        for path, write in self._during(save):
            if self._is_declared(path) or (save.has_root(write.label.root) and not write.stat.size):
                yield Problem(f"{names.base(path)} says that the save is under way")

    def doubts(self, save: Save) -> Iterator[Problem]:
        for path, _ in self._during(save):
            yield Problem(f"{path} is there only while a save is under way")

    def outlived(self, save: Save) -> None:
        """The next save has begun, so what is still here is no sign of a save."""
        for path, write in list(self._during(save)):
            if write.stat.size and write.at <= save.ended and not self._is_declared(path):
                self._history.transient.discard(write.label.series)
                self._lasting.add(write.label.series)
                del self.present[path]

    def settle(self, save: Save, now: float, *, ended: bool) -> float | None:
        """Drop the deleted files that were scratch. Gives the seconds until another may be.

        `ended`: the next save begins now, or the trainer has succeeded.
        """
        state = save.state().keys() - save.vanished.keys()
        main = [p for p in save.parts.values() if p.rank != Rank.OCCASIONAL or p.rank == save.rank]
        remaining = [part for part in main if not state.isdisjoint(part.files)]
        waits = []
        for path, deletion in list(save.vanished.items()) if remaining else ():
            part = save.part_with(path, self._labeller.label(path).series)
            if part is None or not self._may_be_scratch(save, part, path, remaining):
                continue
            present, absent = max(0, deletion.at - save.touched_at), now - deletion.at
            if deletion.renamed:
                wait = max(0.05, present)
            else:
                wait = QUIET_SECONDS if names.is_state(path, part.files[path]) else _MARKER_SECONDS
            # One that goes just as the next save begins may be the first that rotation takes.
            lapsed = ended and (absent >= present or present < _MARKER_SECONDS == wait)
            if absent >= wait or lapsed or deletion.at <= save.touched_at:
                if len(part.files) == 1 and part.label.series not in save.usual:
                    self._history.transient.add(part.label.series)
                save.remove(path)
            else:
                waits.append(wait - absent)
        return min(waits, default=None)

    def _may_be_scratch(self, save: Save, part: Part, path: str, remaining: list[Part]) -> bool:
        stat = part.files[path]
        if self._labeller.is_marker(path) or names.may_point(path, stat):
            return False
        if names.is_state(path, stat):
            return save.vanished[path].renamed or not save.complete or part.late
        if self._is_rotated(save):
            return False
        spans_weights = any(part.first.number < each.first.number for each in remaining)
        in_folder = part in save.parts.values()
        if save.complete and path in save.complete.files:
            return spans_weights and stat.size <= (0 if in_folder else _MARKER_BYTES)
        return spans_weights and (in_folder or stat.size <= _MARKER_BYTES)

    @staticmethod
    def _is_rotated(save: Save) -> bool:
        state = save.state()
        return any(path in state and not each.renamed for path, each in save.vanished.items())

    def _during(self, save: Save) -> Iterator[tuple[str, Write]]:
        for path, write in self.present.items():
            label = write.label
            kin = [part.label for part in save.parts.values() if part.label.counter.order]
            if save.has_root(label.root):
                yield path, write
            elif write.at > save.after and not (save.successor and write.at > save.ended):
                apart = label.counter.order and kin and label.family in {k.family for k in kin}
                if not apart:
                    yield path, write

    def _is_declared(self, path: str) -> bool:
        glob = self._labeller.rules.incomplete_marker
        return bool(glob and names.matches(names.base(path), [names.base(glob)]))
