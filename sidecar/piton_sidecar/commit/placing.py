"""Where a new checkpoint goes in the journal's list. No I/O."""

import math
from collections.abc import Collection, Sequence
from datetime import datetime

from piton.run import Checkpoint
from piton.run.names import escape, unescape
from piton.run.retention import is_loss
from piton_sidecar.layouts.candidates import Candidate
from piton_sidecar.layouts.labels import Labeller

MAX_METRICS = 1024
_KEPT_BY_A_REVISION = (
    *("time", "written", "passed_over", "ignored", "healthy", "defect"),
    *("fell_back", "accepted", "failed_starts", "instead_of"),
)


def describe(candidate: Candidate, owner_id: str, manifest: str, time: datetime) -> Checkpoint:
    finite = [(name, value) for name, value in candidate.metrics.items() if math.isfinite(value)]
    broken = [name for name, value in candidate.metrics.items() if not math.isfinite(value)]
    step = candidate.step
    return Checkpoint(
        id=owner_id,
        name=escape(candidate.name),
        manifest=manifest,
        bytes=candidate.size,
        time=time,
        step=step if step is not None and 0 <= step < 2**63 else None,
        metrics={escape(name[:256]): value for name, value in finite[:MAX_METRICS]},
        nan_loss=any(is_loss(name) and "best" not in name.lower() for name in broken) or None,
    )


def inserted(
    listed: Sequence[Checkpoint], added: Checkpoint, before: Collection[str]
) -> list[Checkpoint]:
    """Ahead of the first whose id is in `before`, or else last."""
    index = next((i for i, each in enumerate(listed) if each.id in before), len(listed))
    return [*listed[:index], added, *listed[index:]]


def revised(listed: Sequence[Checkpoint], old: Checkpoint, new: Checkpoint) -> list[Checkpoint]:
    new = new.but(**{name: getattr(old, name) for name in _KEPT_BY_A_REVISION})
    new = new.but(nan_loss=new.nan_loss or old.nan_loss)
    return [new if each.id == old.id else _redirected(each, old.id, new.id) for each in listed]


def _redirected(checkpoint: Checkpoint, old: str, new: str) -> Checkpoint:
    if old not in checkpoint.needs:
        return checkpoint
    return checkpoint.but(needs=tuple(new if each == old else each for each in checkpoint.needs))


def went_back(old: Checkpoint, new: Checkpoint, labeller: Labeller) -> bool:
    """By all the numbers in their names, if they are alike: a step may restart in each epoch."""
    first, second = (labeller.label(unescape(each.name)) for each in (old, new))
    if first.family == second.family and len(first.counter.order) > 1:
        return second.counter.order < first.counter.order
    return old.step is not None and new.step is not None and new.step < old.step


def appended(
    listed: Sequence[Checkpoint], added: Checkpoint, restored_id: str | None, labeller: Labeller
) -> list[Checkpoint]:
    """A restored checkpoint that the trainer ignores is marked, until the trainer passes it."""
    result = [each.but(instead_of=None) if each.instead_of else each for each in listed]
    for index, each in enumerate(result):
        if each.ignored or (each.id == restored_id and each is result[-1]):
            result[index] = each.but(ignored=went_back(each, added, labeller) or None)
    marked = [index for index, each in enumerate(result) if each.ignored]
    for index in sorted(marked, key=lambda index: result[index].step or 0)[:-1]:
        result[index] = result[index].but(ignored=None)
    return [*result, added]
