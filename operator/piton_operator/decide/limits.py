"""The backoff between attempts, and the limits at which a job stops being restarted."""

from datetime import datetime, timedelta

from piton_operator.decide.model import Actions, Cause
from piton_operator.spec import LiveSpec
from piton_operator.status import JobStatus

FIRST_BACKOFF_SECONDS = 5
MAX_BACKOFF_SECONDS = 300
INACTIVE = ("Queued", "Suspended", "Succeeded", "Failed")


def backoff(failures: int) -> timedelta:
    return timedelta(seconds=min(FIRST_BACKOFF_SECONDS * 2 ** (failures - 1), MAX_BACKOFF_SECONDS))


def with_active_time(status: JobStatus, now: datetime) -> JobStatus:
    """Start or stop the clock of the deadline."""
    if status.start_time and status.phase not in INACTIVE:
        return status.updated(active_since=status.active_since or now)
    if status.active_since is None:
        return status
    seconds = (status.active_seconds or 0) + int((now - status.active_since).total_seconds())
    return status.updated(active_since=None, active_seconds=seconds)


def past_deadline(
    status: JobStatus, live: LiveSpec, now: datetime, actions: Actions
) -> Cause | None:
    limit = live.active_deadline_seconds
    if limit is None or status.active_since is None:
        return None
    deadline = status.active_since + timedelta(seconds=limit - (status.active_seconds or 0))
    if now < deadline:
        actions.wake(deadline)
        return None
    return Cause(
        "DeadlineExceeded",
        f"The job reached its activeDeadlineSeconds of {limit}. Raise it to run the job again.",
    )


def too_many_restarts(restarts: int, live: LiveSpec, why: str) -> Cause | None:
    """`restarts` includes the one that is about to be made."""
    limit = live.max_total_restarts
    if limit is None or restarts <= limit:
        return None
    return Cause(
        "TooManyRestarts",
        f"{why} The job has used up its maxTotalRestarts of {limit}. Correct the cause or raise "
        "the limit.",
    )
