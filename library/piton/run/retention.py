"""Which checkpoints stay."""

from collections.abc import Collection, Sequence

from piton.config import Best, Keep
from piton.run.choice import preferred
from piton.run.entry import Checkpoint


def retained(
    checkpoints: Sequence[Checkpoint], keep: Keep | None, protected: Collection[str] = ()
) -> tuple[Checkpoint, ...]:
    """Those that any rule keeps, the current one, and what they need, in their order."""
    if keep is None or not checkpoints or blind_spot(checkpoints, keep):
        return tuple(checkpoints)
    usable = [each for each in checkpoints if not each.passed_over]
    kept = [checkpoints[-1], *preferred(checkpoints)[: keep.last or 1]]
    kept += [each for each in checkpoints if each.ignored or each.id in protected]
    if keep.best:
        kept += ranked(usable, keep.best)[: keep.best.count]
        kept += ranked(checkpoints, keep.best)[: keep.best.count]
    if keep.every_steps:
        milestones: dict[int, Checkpoint] = {}
        for each in (*usable, *checkpoints):
            if each.step is not None and each.step >= keep.every_steps:
                milestones.setdefault(each.step // keep.every_steps, each)
        kept += milestones.values()
    ids = {each.id for each in kept} | {needed for each in kept for needed in each.needs}
    return tuple(each for each in checkpoints if each.id in ids)


def ranked(checkpoints: Sequence[Checkpoint], best: Best) -> list[Checkpoint]:
    """Those that have the metric, best first. Of equals, the earlier."""
    sign = 1 if best.mode == "min" else -1
    scored = [each for each in checkpoints if best.metric in each.metrics]
    return sorted(scored, key=lambda each: sign * each.metrics[best.metric])


def blind_spot(checkpoints: Sequence[Checkpoint], keep: Keep | None) -> str | None:
    """Why a rule cannot be applied. A misspelt metric must not cost the best checkpoint."""
    if keep is None or not checkpoints:
        return None
    if keep.best and not ranked(checkpoints, keep.best):
        known = ", ".join(sorted({name for each in checkpoints for name in each.metrics}))
        return (
            f"no checkpoint has the metric {keep.best.metric!r} (they have: {known or 'none'}), "
            "so nothing is deleted; correct keep.best.metric"
        )
    if keep.every_steps and all(each.step is None for each in checkpoints):
        return "no checkpoint has a step, so nothing is deleted; remove keep.everySteps"
    return None
