"""Sorts writes into saves. A save ends when one of its series is written again."""

from collections import Counter

from piton_sidecar.layouts import counters, names
from piton_sidecar.layouts.counters import Strength
from piton_sidecar.layouts.history import MAX_SERIES, History
from piton_sidecar.layouts.labels import Labeller, Rank
from piton_sidecar.layouts.saves import TICK_SECONDS, Part, Save, Write

_BURST_SECONDS = 0.5
"""Files with small bare numbers that are written within this time belong to one ensemble."""
_MOST_RANKS = 16
"""A bare number further than this from the others is neither a rank nor a model's index."""
_PIECE_SECONDS = 1.0
"""A file that grows again within this time is being written in pieces."""


class Boundaries:
    def __init__(self, labeller: Labeller, history: History) -> None:
        self._labeller, self._history = labeller, history
        self.last: Save | None = None
        self.by_identity: dict[tuple[object, ...], Save] = {}
        self.between: dict[str, Part] = {}
        """Lighter files that were written since the last save, and may be the next one's."""
        self._rounds: Counter[str] = Counter()
        self.runs: set[str] = set()
        """Numbered folders that have turned out to hold several saves."""
        self.watching = False
        """False while the directory's earlier life is replayed from its mtimes."""

    def add(self, write: Write, now: float) -> Save | None:
        """The save that the write belongs to, which may be a new `last`."""
        save = self.holder(write.path)
        part = save.part_with(write.path, write.label.series) if save else None
        continues = bool(save and part and self._continues(save, part, write))
        if save and part and continues and not self._outgrows(save, part, write):
            part.add(write)
        elif self._is_weighty(write):
            if save and continues:
                save.remove(write.path)
            self.forget(write.path, write.label.series)
            self.runs.update([write.label.root] if self._is_a_run(write) else ())
            save = self._save_for(write) or self._open(write, now)
            self._join(save, write)
        else:
            save = self._add_lighter(write)
        if save:
            save.vanished.pop(write.path, None)
            save.touched_at = now
        return save

    def holder(self, path: str) -> Save | None:
        """The latest save that wrote the path."""
        label = self._labeller.label(path)
        saves = (self.last, self.by_identity.get(label.identity) if label.root else None)
        return next((each for each in saves if each and each.part_with(path, label.series)), None)

    def insert(self, save: Save) -> None:
        """Make a save whose files are known the last one."""
        if self.last:
            self.last.successor, self.last.moved_on = save, True
        self.last, self.between = save, {}
        self._rounds.clear()
        for part in save.parts.values():
            self._index(save, part.first)

    def forget(self, path: str, series: str) -> None:
        """Remove a path from the lighter files that were written since the last save."""
        part = self.between.get(series)
        if part and part.files.pop(path, None) and not part.files:
            del self.between[series]

    def is_frequent(self, series: str) -> bool:
        return self._rounds[series] > 1 or self._history.role(series) == "frequent"

    def is_far(self, gap: float) -> bool:
        """Whether it is more like a pause between saves than like one within a save."""
        pause = self._history.pause
        return gap > (pause / 2 if pause else _PIECE_SECONDS)

    def can_open(self, write: Write) -> bool:
        """Whether such a file can begin a save."""
        if write.label.strength == Strength.DECLARED:
            return True
        if self._labeller.rules.checkpoints:
            return False
        if write.rank >= Rank.OCCASIONAL or self._labeller.is_marker(write.path):
            return True
        series = write.label.series
        if self._history.role(series) == "part" or (self.last and series in self.last.parts):
            # A file of an unknown format is first seen empty.
            unknown = write.stat.kind == "file" and not names.is_text(write.path)
            if write.label.strength >= Strength.STEP or unknown:
                return True
        highest = max(self._history.main_rank, self.last.rank if self.last else Rank.OTHER)
        return write.rank == Rank.TEXT_STATE >= highest

    def _continues(self, save: Save, part: Part, write: Write) -> bool:
        old, gap = part.files[write.path], write.at - part.ended
        restarted = write.stat.size < old.size or write.stat.inode != old.inode
        series = write.label.series
        if write.path not in part.whole:
            # If the files that follow it have come since, the looks have missed its end.
            overtaken = not write.label.root and any(
                other.began > part.ended and self._history.precedes(series, name)
                for name, other in save.parts.items()
                if write.at > other.ended
            )
            return not overtaken and (not restarted or gap < _PIECE_SECONDS)
        if restarted or write.stat.size <= old.size or part.whole[write.path]:
            return False
        # Where a close cannot be seen, a piece of an unknown format looks like the whole.
        usual = [each.size for each in save.usual.get(series, ())]
        if usual and sum(stat.size for stat in part.files.values()) < min(usual):
            return True
        if save.complete:
            return False
        if self._labeller.has_marker or write.label.strength >= Strength.STEP:
            return True
        return gap < _PIECE_SECONDS and part.ended >= save.ended

    def _outgrows(self, save: Save, part: Part, write: Write) -> bool:
        """A file of an unknown format is taken for a light one until it has grown."""
        return part not in save.parts.values() and self.can_open(write)

    def _is_weighty(self, write: Write) -> bool:
        label = write.label
        same = self.by_identity.get(label.identity) if label.strength >= Strength.STEP else None
        return bool(same and same.has_root(label.root)) or self.can_open(write)

    def _is_a_run(self, write: Write) -> bool:
        label, last = write.label, self.last
        part = last.parts.get(label.series) if last and last.has_root(label.root) else None
        if not (last and part) or label.root == write.path or label.strength >= Strength.STEP:
            return False
        siblings = (each for save in self.by_identity.values() for each in save.parts.values())
        if (
            write.rank < Rank.STATE
            or write.at - part.ended < _PIECE_SECONDS
            or (
                label.strength == Strength.PLAIN
                and any(
                    p.label.family == label.family and p.label.root != label.root for p in siblings
                )
            )
        ):
            return False
        inner = counters.counter_in(names.base(write.path))
        is_no_rank = inner is not None and (bool(last.complete) or inner.order[-1] > _MOST_RANKS)
        return write.path in part.files or is_no_rank

    def _save_for(self, write: Write) -> Save | None:
        """The existing save that the write belongs to, or None if it begins a new one."""
        label, last = write.label, self.last
        same = self.by_identity.get(label.identity) if label.root else None
        if same and (label.strength >= Strength.STEP or same is not last):
            if last and last.rewrites is same and not last.part_with(write.path, label.series):
                return last
            if same.part_with(write.path, label.series):
                return same if self._amends(same, write) else None
            is_recent = last in (same, same.successor) and label.series not in same.parts
            if is_recent or same.has_root(label.root) or label.strength == Strength.DECLARED:
                state = same.state() if same.vanished else {}  # A save may have many files.
                return None if state and state.keys() <= same.vanished.keys() else same
        if last is None or label.strength == Strength.DECLARED:
            return None
        if part := last.parts.get(label.series):
            if write.path in part.files:
                retouched = self._labeller.is_marker(write.path) and not self.between
                return last if retouched else None
            together = part.label.identity == label.identity or self._is_one_of_several(part, write)
            return last if together else None
        return None if self._is_numbered_apart(last, write) or self._leads(last, write) else last

    def _amends(self, save: Save, write: Write) -> bool:
        """Whether the write only updates a small file of the save, and does not begin a new one."""
        if names.is_state(write.path, write.stat) or save.vanished:
            return False
        if not save.complete or self._labeller.is_marker(write.path):
            return True
        series, state = write.label.series, save.state()
        if not state:
            return False
        began = save.parts[series].began if series in save.parts else save.ended
        return not any(p.began > began for p in save.parts.values() if p.files.keys() & state)

    def _is_one_of_several(self, part: Part, write: Write) -> bool:
        counter, series = write.label.counter, write.label.series
        if (
            counter.labelled
            or counter.order[-1] > len(part.files) + _MOST_RANKS
            or not self.watching
        ):
            return False
        gap, complete = write.at - part.ended, self.last and self.last.complete
        if series not in self._history.reused:
            return gap < _BURST_SECONDS and not complete
        usual = min((each.usage[series].files for each in self._history.samples(series)), default=0)
        longest = max((each.pause or 0 for each in self._history.patterns[-16:]), default=0)
        return len(part.files) < usual or gap < longest / 4

    def _is_numbered_apart(self, last: Save, write: Write) -> bool:
        label = write.label
        return label.strength >= Strength.PLAIN and any(
            part.label.identity != label.identity
            and part.label.strength == label.strength
            and (
                part.label.family == label.family
                or (
                    label.root != write.path
                    and names.base(part.first.path) == names.base(write.path)
                )
            )
            and len({self._labeller.label(path).identity for path in part.files}) == 1
            for part in last.parts.values()
        )

    def _leads(self, last: Save, write: Write) -> bool:
        """Whether a series that the last save lacks begins the next, or is late for that one."""
        history, series = self._history, write.label.series
        if self._labeller.is_marker(write.path):
            return False
        known, far = bool(history.samples(series)), self.is_far(write.at - last.ended)
        numbered = write.label.strength >= Strength.STEP and write.rank != Rank.OCCASIONAL
        if any(self._labeller.is_marker(part.first.path) for part in last.parts.values()):
            return (
                numbered
                or _is_next_folder(last, write)
                or (known and (far or write.rank != Rank.OCCASIONAL))
            )
        if last.complete and write.rank > last.rank:
            return True
        if last.complete and far and (known or (numbered and not names.is_optimizer(write.path))):
            return True
        if any(history.precedes(series, other) for other in last.parts):
            return far or bool(last.complete)
        # After a look was missed, two files that are far apart may be of two saves.
        latest = max(last.parts.values(), key=lambda part: part.ended, default=None)
        unseen = latest is not None and latest.first.look == write.look and known and far
        return unseen and not any(history.precedes(other, series) for other in last.parts)

    def _join(self, save: Save, write: Write) -> None:
        if part := save.parts.get(write.label.series):
            part.add(write)
        else:
            save.parts[write.label.series] = Part.of(write, late=save.complete is not None)
        self._index(save, write)

    def _index(self, save: Save, write: Write) -> None:
        if write.label.root:
            self.by_identity[write.label.identity] = save

    def _open(self, write: Write, now: float) -> Save:
        label, last = write.label, self.last
        earlier = self.by_identity.get(label.identity) if label.root else None
        rewrites = earlier if earlier and earlier.has_root(label.root) else None
        if earlier and earlier.part_with(write.path, label.series):
            rewrites = earlier
            # Many scripts save the newest name again at the end. That does not make it a slot.
            if earlier is not last or earlier.rewrites or not self._history.samples(label.series):
                self._history.reused.add(label.series)
        save = Save(write.number, now, now, rewrites=rewrites)
        if last:
            last.moved_on = label.series in last.parts or any(
                label.root and part.label.family == label.family for part in last.parts.values()
            )
            self._cut_at_longest_pause(last, save, write)
            last.successor, save.after = save, last.ended
        self._take_leading(last, save, write)
        self.last = save
        return save

    def _cut_at_longest_pause(self, last: Save, save: Save, write: Write) -> None:
        """What the trainer wrote after that pause is the beginning of the new save."""
        parts = sorted(last.parts.values(), key=lambda part: part.first.number)
        repeated = last.parts.get(write.label.series)
        pause, at, ended = 0.0, 0, parts[0].ended if parts else 0
        for index, part in enumerate(parts[1:], 1):
            passed = repeated is None or repeated.first.number < part.first.number
            if passed and part.began - ended > pause:
                pause, at = part.began - ended, index
            ended = max(ended, part.ended)
        if pause <= 2 * max(0.0, write.at - ended) + TICK_SECONDS:
            return
        numbers = {p.label.identity for p in parts[:at] if p.label.strength >= Strength.PLAIN}
        moved = [
            part
            for part in parts[at:]
            if not self._labeller.is_marker(part.first.path)
            and (part.label.identity not in numbers or part.label.identity == write.label.identity)
            and part.label.strength != Strength.DECLARED
        ]
        if not moved or any(self._labeller.is_marker(part.first.path) for part in parts):
            return
        usual = any(self._history.role(part.label.series) == "part" for part in moved)
        expected = any(self._history.precedes(p.label.series, parts[0].label.series) for p in moved)
        if usual and not (expected or self._history.patterns[-1].unsure):
            last.unsure_start = True  # One slow save does not change what was learned.
            return
        save.unsure_start = not expected and any(part.rank != Rank.OCCASIONAL for part in moved)
        last.moved_on &= not expected
        save.number = moved[0].first.number
        for part in moved:
            part.late = False
            save.parts[part.label.series] = last.parts.pop(part.label.series)
            self._index(save, part.first)

    def _take_leading(self, last: Save | None, save: Save, write: Write) -> None:
        began = min(write.at, save.began) if save.parts else write.at
        for series, part in self.between.items():
            before = last.trailing.get(series) if last else None
            # A file may be written as a save begins and again as it ends.
            tight = last and before and before.ended - last.ended < (began - last.ended) / 4
            follows = last and part.ended - last.ended < (began - part.ended) / 8
            unknown = not (self._history.role(series) or self._labeller.has_marker)
            if last and follows and unknown and self._rounds[series] == 1:
                last.trailing[series] = part
            elif self._rounds[series] == 1 and (before is None or tight):
                save.leading[series] = part
            elif last:
                last.frequent.add(series)
        if last:
            self._take_trailing(last, save, write, began)
        self.between = {}
        self._rounds.clear()

    def _take_trailing(self, last: Save, save: Save, write: Write, began: float) -> None:
        """What seemed to follow the last save may have been the beginning of this one."""
        for series, part in list(last.trailing.items()):
            nearer = part.began - last.ended > 2 * (began - part.ended) + TICK_SECONDS
            leads = nearer and self._history.role(series) != "trailing"
            if part.label.strength >= Strength.PLAIN:
                leads = part.label.identity == write.label.identity
            if leads and series not in self.between:
                del last.trailing[series]
                gone = [last.vanished.pop(path) for path in part.files.keys() & last.vanished]
                save.leading |= {} if gone else {series: part}

    def _add_lighter(self, write: Write) -> Save | None:
        label, series, last = write.label, write.label.series, self.last
        if not _may_go_with_saves(write):
            return None
        own = last.part_with(write.path, series) if last and not last.stored else None
        if last and last.complete and self.is_far(write.at - last.ended):
            own = None
        numbered = last and any(part.label.root for part in last.parts.values())
        if last and own and numbered and write.at - last.ended < _BURST_SECONDS:
            own.add(write)  # Each rank may write the same small file as it saves.
            return last
        if last and self._trails(last, write):
            if series in last.trailing:
                last.trailing[series].add(write)
            else:
                last.trailing[series] = Part.of(write)
            return last
        part = self.between.get(series)
        if part and part.label.identity == label.identity and write.path not in part.whole:
            part.add(write)
        elif part or len(self.between) < MAX_SERIES:
            self.between[series] = Part.of(write)
            self._rounds[series] += 1
        return None

    def _trails(self, last: Save, write: Write) -> bool:
        label, series = write.label, write.label.series
        if part := last.trailing.get(series):
            ranks = label.strength < Strength.STEP and write.at - part.ended < _BURST_SECONDS
            return write.path not in part.files and (ranks or part.label.identity == label.identity)
        if series in last.parts or series in self.between or len(last.trailing) >= MAX_SERIES:
            return False
        if label.root and label.strength >= Strength.DATE:
            numbered = [p.label for p in last.parts.values() if label.is_named_after(p.label)]
            if numbered and all(each.identity != label.identity for each in numbered):
                return False
        role, gap = self._history.role(series), write.at - last.ended
        # Files that are written within one tick of the clock are seen in either order.
        if last.has_root(label.root) and series not in last.leading and not self.is_far(gap):
            return role != "frequent"
        if role in ("frequent", "leading"):
            return False
        leading = last.leading.get(series)
        if role == "trailing" or leading is None:
            return True
        # It was there before the first save too, but it is written much closer to that save's end.
        lead = last.began - leading.ended
        return lead > _PIECE_SECONDS and gap < lead / 4 and not self._labeller.has_marker


def _may_go_with_saves(write: Write) -> bool:
    """Numbered outputs are never awaited. A buffer that is saved with the weights is."""
    if write.rank != Rank.OUTPUT:
        return not names.is_database(write.path)
    unnumbered = write.label.strength == Strength.NONE and not write.label.identity
    is_buffer = write.label.meaning == "buffer" and write.label.strength >= Strength.PLAIN
    return names.is_state(write.path, write.stat) and (unnumbered or is_buffer)


def _is_next_folder(last: Save, write: Write) -> bool:
    """Whether it has the name of one of the last save's files, in a folder beside that one's."""
    folder, _, name = write.path.rpartition("/")
    return write.rank != Rank.OCCASIONAL and any(
        names.base(path) == name and names.parent(names.parent(path)) == names.parent(folder)
        for path in last.state()
        if folder and "/" in path
    )
