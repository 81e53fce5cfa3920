"""What a path is to a layout: its series, its place in that series, and how weighty it is."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

from piton.config.layout import Rules
from piton.run.entry import FIXED_NAME
from piton.run.names import parents
from piton_sidecar.disk.tree import FileStat
from piton_sidecar.layouts import counters, names
from piton_sidecar.layouts.counters import Counter, Strength

QUIET_SECONDS = 5
_SAVES_FOLDERS = frozenset({"save", "saves", "checkpoints", "ckpts", "snapshots"})
_DAY_AND_HOUR = re.compile(r"(^|/)\d{4}-\d\d-\d\d/\d\d-\d\d-\d\d(/|$)")
_DAY_OR_HOUR = re.compile(r"\d+-\d\d-\d\d")

Use = Literal["stored", "ignored", "temporary", "log", "pointer"]
"""`pointer` is for those that the rules declare, which are made anew for each checkpoint."""


class Rank(IntEnum):
    OUTPUT = 0
    """Predictions, replay chunks, media, a tracker's files."""
    OTHER = 1
    TEXT_STATE = 2
    """Such as state.json. It makes a save only where there are no weights."""
    OCCASIONAL = 3
    STATE = 4
    MODEL = 5


class Label(NamedTuple):
    series: str
    """The path with all numbers blanked. Saves are compared by it."""
    identity: tuple[object, ...]
    """The same for the files of one numbered save."""
    meaning: names.Meaning
    root: str = ""
    """The file or folder whose name has the counter."""
    name: str = ""
    """The root, or the prefix that the rules give to a group of files."""
    counter: Counter = Counter((), None, Strength.NONE, "")
    family: str = ""
    """The same for the roots that may replace one another."""

    @property
    def strength(self) -> Strength:
        return self.counter.strength

    def is_named_after(self, other: "Label") -> bool:
        """Whether it is of the other's family, perhaps with a suffix, as model_3.pt.new is."""
        return self.family == other.family or self.family.startswith(f"{other.family}.")


@dataclass(frozen=True)
class Labeller:
    """A layout as it applies to one directory."""

    rules: Rules
    ignore: tuple[str, ...] = ()
    logs: tuple[str, ...] = ()
    containers: frozenset[str] = frozenset()
    """Folders that hold checkpoints, whatever their names suggest: run_1 in run_1/100."""
    lasting: frozenset[str] = frozenset()
    """Folders with a temporary name in which the trainer keeps its saves."""
    _labels: dict[str, Label] = field(default_factory=dict, compare=False)

    @property
    def has_marker(self) -> bool:
        return bool(self.rules.marker) or any(pointer.marks for pointer in self.rules.pointers)

    @property
    def quiet_seconds(self) -> int:
        if self.rules.quiet_seconds is not None:
            return self.rules.quiet_seconds
        return 0 if self.has_marker else QUIET_SECONDS

    @property
    def is_heuristic(self) -> bool:
        return not self.has_marker or self.quiet_seconds > 0

    def use(self, path: str, stat: FileStat) -> Use:
        if names.lies_in(path, self.ignore):
            return "ignored"
        if self.temporary_part(path):
            return "temporary"
        if names.lies_in(path, (*names.EVENTS, *self.logs)):
            return "log"
        for pointer in self.rules.pointers:
            if pointer.name == names.base(path) and (pointer.format == "link") == bool(stat.target):
                return "pointer" if stat.kind != "dir" else "stored"
        if names.lies_in(path, names.LOGS) and names.base(path) not in names.NOT_LOGS:
            return "stored" if self.label(path).strength >= Strength.STEP else "log"
        return "stored"

    def temporary_part(self, path: str) -> str | None:
        """The outermost file or folder on the path that has a temporary name."""
        if not names.lies_in(path, names.TEMPORARY):
            return None
        parts = (each for each in (*parents(path), path) if each not in self.lasting)
        return next((p for p in parts if names.matches(names.base(p), names.TEMPORARY)), None)

    def is_marker(self, path: str) -> bool:
        marker = self.rules.marker
        return bool(marker and names.matches(names.base(path), [names.base(marker)]))

    def label(self, path: str) -> Label:
        if path not in self._labels:
            self._labels[path] = self._declared(path) or _by_convention(path, self.containers)
        return self._labels[path]

    def forget(self, path: str) -> None:
        self._labels.pop(path, None)

    def rank(self, path: str, stat: FileStat) -> Rank:
        label = self.label(path)
        if label.strength == Strength.DECLARED:
            return Rank.MODEL if stat.kind == "file" else Rank.OTHER
        if label.meaning in ("output", "buffer"):
            return Rank.OUTPUT
        if stat.kind != "file" or names.is_settings(path) or names.lies_in(path, names.SOURCES):
            return Rank.OTHER
        if not names.is_state(path, stat):
            named = (
                names.meaning(f"{names.base(label.root)}/{names.base(path)}")
                == "model"
                == label.meaning
            )
            named |= label.strength == Strength.STEP
            passive = names.may_point(path, stat) or names.is_appended(path)
            passive |= names.is_database(path)
            return Rank.TEXT_STATE if named and not passive else Rank.OTHER
        if names.is_occasional(path):
            return Rank.OCCASIONAL
        return Rank.MODEL if label.meaning == "model" else Rank.STATE

    def _declared(self, path: str) -> Label | None:
        if not self.rules.checkpoints:
            return None
        for root in (*parents(path), path):
            match = re.fullmatch(self.rules.checkpoints, names.base(root), re.DOTALL)
            if match and root not in self.containers:
                groups, folder = match.groupdict(), names.parent(root)
                given = groups.get("name")
                name = names.join(folder, names.base(root) if given is None else given)
                step, order = _integer(groups.get("step")), _integer(groups.get("order"))
                key = tuple(number for number in (order, step) if number is not None)
                counter = Counter(key, step, Strength.DECLARED, "")
                series = names.template(path)
                name = name or FIXED_NAME
                return Label(series, (name,), "model", root, name, counter, f"{folder}/*")
        return None


def _integer(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) <= 18 else None


def _by_convention(path: str, containers: frozenset[str]) -> Label:
    if names.is_media(path) or names.lies_in(path, names.TRACKERS):
        meaning: names.Meaning = "output"
    else:
        meaning = names.meaning(path)
    parts = path.split("/")
    found = [
        (index, counter)
        for index, part in enumerate(parts)
        if (counter := counters.counter_in(part))
        and not (counter.strength < Strength.STEP and _names_a_run(parts, index, containers))
    ]
    if not found or names.lies_in(path, names.TRACKERS):
        numbers = tuple(re.findall(r"\d+", counters.without_parts(path)))
        return Label(names.template(path), numbers, meaning)
    index, counter = max(found, key=lambda pair: _precedence(parts[pair[0]], *pair))
    root, folder = "/".join(parts[: index + 1]), counters.without_parts("/".join(parts[:index]))
    family = names.join(folder, counter.family)
    is_array = path.endswith((".npy", ".npz"))
    if meaning == "unknown" and counters.only_counts(parts[index]):
        counts_saves = counter.strength == Strength.STEP or not is_array
        meaning = "model" if counts_saves and counter.strength != Strength.DATE else meaning
    if meaning == "unknown" and is_array and root == path:
        meaning = "unknown" if counter.strength == Strength.STEP else "output"
    identity = (*re.findall(r"\d+", family), counter.order)
    series = names.template("/".join([*parts[:index], counter.family, *parts[index + 1 :]]))
    return Label(series, identity, meaning, root, root, counter, family)


def _names_a_run(parts: list[str], index: int, containers: frozenset[str]) -> bool:
    """Whether a number names the run, as a seed above save/ or Hydra's start time does."""
    if _DAY_AND_HOUR.search("/".join(parts[max(0, index - 1) : index + 2])):
        return bool(_DAY_OR_HOUR.fullmatch(parts[index]))
    below = parts[index + 1 : -1]
    return "/".join(parts[: index + 1]) in containers or not _SAVES_FOLDERS.isdisjoint(below)


def _precedence(part: str, index: int, counter: Counter) -> tuple[int, int]:
    """Of steps the outermost counts saves, and of dates the innermost: the others name the run."""
    if counter.strength == Strength.STEP:
        return 4, -index
    if counter.strength == Strength.DATE:
        return 3 if names.meaning(part) == "model" else 0, index
    return (2, -index) if part.isdecimal() else (1, -index)
