"""The order in which the files of a directory at rest were probably written."""

from collections.abc import Sequence
from itertools import pairwise

from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts import names
from piton_sidecar.layouts.counters import Strength
from piton_sidecar.layouts.labels import Labeller, Rank

_SECOND_NS = 10**9


def written_ns(stat: FileStat) -> int:
    """A restored mtime may lie in the future, and a ctime cannot."""
    return min(stat.mtime_ns, stat.ctime_ns or stat.mtime_ns)


def natural_key(path: str, stat: FileStat, labeller: Labeller) -> tuple[object, ...]:
    """For files whose times tell nothing: by number, with the weights first and pointers last."""
    label = labeller.label(path)
    numbered = label.strength >= Strength.DATE and bool(label.counter.order)
    last = labeller.is_marker(path) or names.may_point(path, stat)
    order = label.counter.order if numbered else ()
    return not numbered, label.identity[:-1], order, last, not names.is_state(path, stat), path


def was_copied(files: Tree, labeller: Labeller) -> bool:
    """Whether the saves' times disagree with their numbers, as in a copy of the directory."""
    families: dict[str, dict[tuple[int, ...], int]] = {}
    for path, stat in files.items():
        label = labeller.label(path)
        if label.counter.order and labeller.rank(path, stat) >= Rank.TEXT_STATE:
            times = families.setdefault(label.family, {})
            times[label.counter.order] = min(
                written_ns(stat), times.get(label.counter.order, 2**63)
            )
    for times in families.values():
        by_number = [times[order] for order in sorted(times)]
        if by_number != sorted(by_number) and not _is_ring(sorted(times), by_number):
            return True
    return False


def _is_ring(orders: Sequence[tuple[int, ...]], times: Sequence[int]) -> bool:
    """Whether a few slots, numbered from 0 or 1, are written in turn."""
    first = orders[0][-1]
    slots = first <= 1 and list(orders) == [(n,) for n in range(first, first + len(orders))]
    wraps = sum(later < earlier for earlier, later in pairwise(times)) == 1 and times[-1] < times[0]
    spaced = all(b - a >= _SECOND_NS / 2 for a, b in pairwise(sorted(times)))
    shifted = list(times) == sorted(times, reverse=True)  # As logrotate does: 0 is the newest.
    return slots and spaced and (shifted or (wraps and len(orders) > 2))
