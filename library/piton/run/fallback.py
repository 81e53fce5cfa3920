"""When a start passes over the newest checkpoint, as unhealthy or as suspect. No I/O."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from piton.errors import ConfigError
from piton.run.choice import preferred
from piton.run.entry import Attempt, Checkpoint

EARLY = timedelta(minutes=10)
FAILURES_TO_SUSPECT = 2


class UnhealthyAgainError(ConfigError):
    """Another start from the last healthy checkpoint would only repeat the last two."""

    reason = "UnhealthyAgain"


class Fallback(NamedTuple):
    checkpoints: Sequence[Checkpoint]
    """The last is the one to start from."""
    news: str | None = None


def past_unhealthy(listed: Sequence[Checkpoint], url: str, *, allowed: bool) -> Fallback:
    """`allowed` is the job's setting now, which may differ from that of the job that saved them."""
    marked = list(listed)
    for index, each in reversed(list(enumerate(listed))):
        if each.healthy is not False or each.accepted:
            break
        if each.passed_over in (None, "unhealthy"):
            marked[index] = each.but(passed_over="unhealthy" if allowed else None)
    if not marked or not marked[-1].defect or marked[-1].accepted:
        return Fallback(marked)
    newest, chosen = marked[-1], preferred(marked)[0]
    trouble = f"{newest.title} is unhealthy: it has {newest.defect}"
    if chosen.healthy is False and not chosen.accepted:
        why = "the run has no healthy checkpoint" if allowed else "onUnhealthy is Warn"
        return Fallback(marked, f"{trouble}; resuming from it all the same, since {why}")
    if chosen.fell_back:
        raise UnhealthyAgainError(
            f"the run has turned unhealthy twice after {chosen.title}, and now {trouble}; change "
            f"the training, such as its learning rate or seed, and run `piton rollback {url} "
            f"{chosen.id}` to try again, or set onUnhealthy to Warn (--on-unhealthy) to go on"
        )
    news = f"{trouble}; going back to {chosen.title}"
    return Fallback(_ending_with(marked, chosen.but(fell_back=True)), news)


def past_suspect(listed: Sequence[Checkpoint], last: Attempt | None) -> Fallback:
    """Call it once for each attempt, since it counts that attempt's failure."""
    if (verdict := after_trial(listed, last)).news:
        return verdict
    if not (listed and last and _failed_early(last) and last.restored == listed[-1].id):
        return Fallback(listed)
    head = listed[-1]
    head = head.but(failed_starts=(head.failed_starts or 0) + 1)
    earlier = [each for each in listed[:-1] if not each.passed_over and each.healthy is not False]
    if head.failed_starts != FAILURES_TO_SUSPECT or head.passed_over or not earlier:
        return Fallback(_ending_with(listed, head))
    before = earlier[-1].but(instead_of=head.id)
    return Fallback(
        _ending_with(_ending_with(listed, head.but(passed_over="suspect")), before),
        f"{head.title} is suspect: the trainer has failed twice soon after starting from it; "
        f"trying {before.title} once",
    )


def after_trial(listed: Sequence[Checkpoint], last: Attempt | None) -> Fallback:
    """Clears a suspect if the trainer has failed from the one before too. It may be repeated."""
    by_id = {each.id: each for each in listed}
    tried = by_id.get(last.restored or "") if last and _failed_early(last) else None
    suspect = by_id.get(tried.instead_of or "") if tried else None
    if not (tried and suspect and listed[-1] in (tried, suspect)):
        return Fallback(listed)
    return Fallback(
        _ending_with(listed, suspect.but(passed_over=None)),
        f"the trainer failed from {tried.title} too, so {suspect.title} was not the cause; "
        "the run goes back to it",
    )


def _failed_early(attempt: Attempt) -> bool:
    if attempt.ending != "failed" or attempt.saves or not (attempt.running and attempt.ended):
        return False
    return attempt.ended - attempt.running <= EARLY


def _ending_with(listed: Sequence[Checkpoint], last: Checkpoint) -> list[Checkpoint]:
    return [*(each for each in listed if each.id != last.id), last]
