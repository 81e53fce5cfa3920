"""What the trainer's saves have looked like. It is stored with each checkpoint."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from piton_sidecar.layouts.labels import Rank

COMPARED = 3
"""A file is awaited when each of this many saves had it."""
MAX_SERIES = 128
_MAX_PATTERNS = 24
_RECENT = 8
_VERSION = 2

Role = Literal["part", "optional", "leading", "trailing", "frequent"]


class Usage(NamedTuple):
    """What one save did with one series."""

    role: Role
    files: int = 0
    size: int = 0
    ended: float = 0
    """Seconds after the save began."""
    began: float = 0


class SavePattern(NamedTuple):
    usage: dict[str, Usage]
    rank: int
    pause: float | None
    """Seconds until the next save began."""
    unsure: bool = False

    def wrote(self, series: str) -> bool:
        return series in self.usage and self.usage[series].role in ("part", "optional")


@dataclass
class History:
    layout: str | None = None
    nodes: int = 1
    patterns: list[SavePattern] = field(default_factory=list)
    transient: set[str] = field(default_factory=set)
    """Series that come and go within a save, so that their presence means that one is under way."""
    reused: set[str] = field(default_factory=set)
    """Series whose numbered names are written again, so that their numbers are no steps."""
    rotations: dict[str, int] = field(default_factory=dict)
    """By family: at how many saves the trainer has deleted one of it."""
    shares: list[dict[str, int]] = field(default_factory=list)
    """For the last saves, how many files of each series came from other nodes, and which nodes."""
    level: int = 0
    """The highest rank that the trainer has saved twice."""

    def __post_init__(self) -> None:
        self._samples: dict[str, tuple[SavePattern, ...]] = {}

    def add(self, pattern: SavePattern) -> None:
        if any(each.rank >= pattern.rank for each in self.patterns):
            self.level = max(self.level, pattern.rank)
        self.patterns.append(pattern)
        self._samples = {}
        if len(self.patterns) > _RECENT:
            # A series with a slow rhythm must not be forgotten because another has a fast one.
            series = {name for each in self.patterns for name in each.usage}
            used = {id(each) for name in series for each in self.samples(name)}
            old = [each for each in self.patterns[:-_RECENT] if id(each) in used]
            self.patterns = [*old, *self.patterns[-_RECENT:]][-_MAX_PATTERNS:]

    def replace_only(self, pattern: SavePattern) -> None:
        self.patterns, self._samples = [pattern], {}

    def samples(self, series: str) -> tuple[SavePattern, ...]:
        """The last saves that wrote this series."""
        if series not in self._samples:
            self._samples[series] = tuple(p for p in self.patterns if p.wrote(series))[-COMPARED:]
        return self._samples[series]

    def usual(self, written: Iterable[str], roles: Sequence[Role]) -> dict[str, list[Usage]]:
        """What each of the last saves that wrote one of these series also wrote."""
        found: dict[str, list[Usage]] = {}
        groups = {tuple(map(id, self.samples(series))): series for series in written}
        for series in groups.values():
            samples = self.samples(series)
            for other in {name: None for each in samples[-2:] for name in each.usage}:
                usages = [each.usage[other] for each in samples if other in each.usage]
                always = all(usage.role in roles for usage in usages) and (
                    len(usages) == len(samples) or self._was_skipped_once(other, series)
                )
                if always and not self._only_happens_to_precede(other, series):
                    found.setdefault(other, usages)
        return found

    def precedes(self, first: str, second: str) -> bool:
        """Whether the first has ended before the second in each of the last saves that had both."""
        both = [each.usage for each in self.samples(first) if each.wrote(second)]
        gaps = [usage[second].ended - usage[first].ended for usage in both]
        overlap = any(usage[second].began < usage[first].ended for usage in both)
        return bool(gaps) and min(gaps) >= 0 < max(gaps) and not overlap

    def role(self, series: str) -> Role | None:
        """What it was in the last save that had it."""
        found = (each.usage[series] for each in reversed(self.patterns) if series in each.usage)
        return next((usage.role for usage in found), None)

    @property
    def pause(self) -> float | None:
        """The shortest of the last pauses between saves."""
        return min((p.pause for p in self.patterns[-COMPARED:] if p.pause), default=None)

    @property
    def main_rank(self) -> Rank:
        """A save of a lower rank, such as predictions alone, only adds to the checkpoint before."""
        return Rank(max([self.level, *(each.rank for each in self.patterns[-_RECENT:])]))

    def usual_shares(self) -> dict[str, int]:
        if not self.shares:
            return {}
        always = [name for name in self.shares[-1] if all(name in each for each in self.shares)]
        return {name: min(each[name] for each in self.shares) for name in always}

    def add_shares(self, counts: Mapping[str, int]) -> None:
        self.shares = [*self.shares, dict(counts)][-COMPARED:]

    def encode(self, last: SavePattern | None) -> tuple[str, ...]:
        patterns = [*self.patterns, last] if last else self.patterns
        sets = [sorted(each)[-MAX_SERIES:] for each in (self.transient, self.reused)]
        rotations = dict(list(self.rotations.items())[-MAX_SERIES:])
        fields = [self.layout, self.nodes, patterns, *sets, rotations, self.shares, self.level]
        return (json.dumps([_VERSION, *fields], separators=(",", ":")),)

    @classmethod
    def decode(cls, shape: Sequence[str]) -> "History":
        """What cannot be read is learned again. Format 1 gives only its layout."""
        try:
            version, layout, *rest = json.loads(shape[0])
            if version != _VERSION:
                return cls(str(layout))
            nodes, patterns, transient, reused, rotations, shares, level = rest
            return cls(
                layout and str(layout),
                int(nodes),
                [_pattern(*each) for each in patterns[-_MAX_PATTERNS - 1 :]],
                set(map(str, transient)),
                set(map(str, reused)),
                _counts(rotations),
                [_counts(each) for each in shares[-COMPARED:]],
                Rank(level),
            )
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
            return cls()

    def _was_skipped_once(self, other: str, series: str) -> bool:
        """One save that failed halfway is no change of habit."""
        had = [other in each.usage for each in self.patterns[-_RECENT:] if each.wrote(series)]
        return had.count(False) == 1 and had.index(False) >= 2

    def _only_happens_to_precede(self, other: str, series: str) -> bool:
        """Whether `other` is also saved by itself, and so need not be awaited with `series`."""
        alone = any(not each.wrote(series) for each in self.patterns if each.wrote(other))
        return alone and self.precedes(other, series)


def _pattern(usage: dict[str, list[float]], rank: int, pause: float, unsure: bool) -> SavePattern:
    usages = {
        series: Usage(role, int(files), int(size), float(ended), float(began))  # type: ignore[arg-type]
        for series, (role, files, size, ended, began) in usage.items()
    }
    return SavePattern(usages, Rank(rank), pause and float(pause), bool(unsure))


def _counts(saved: Mapping[str, int]) -> dict[str, int]:
    return {name: int(count) for name, count in saved.items()}
