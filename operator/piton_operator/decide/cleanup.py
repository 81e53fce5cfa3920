"""What is left of attempts that have ended."""

from collections.abc import Sequence
from datetime import datetime

from piton_operator.decide.model import Actions
from piton_operator.decide.objects import BatchJob, Pod
from piton_operator.status import JobStatus


def unfinished_pods(pods: Sequence[Pod], now: datetime, actions: Actions) -> list[Pod]:
    """Those that the next attempt has to wait for."""
    unfinished = []
    for pod in pods:
        deadline = pod.assumed_gone_at
        if not pod.terminal and (deadline is None or now < deadline):
            unfinished.append(pod)
            if deadline:
                actions.wake(deadline)
    return unfinished


def delete_ended(
    status: JobStatus, jobs: Sequence[BatchJob], pods: Sequence[Pod], actions: Actions
) -> None:
    """The last attempt that failed or succeeded keeps its pods, for their logs."""
    ended = max(status.last_ended, status.attempt - 1)
    for job in jobs:
        if job.attempt > ended or job.deleting:
            continue
        failed = any(p.attempt == job.attempt and p.failing and not p.deleting for p in pods)
        # Once one of its pods has failed, a Job of trainers creates no other.
        is_over = (failed and not actions.launch) or status.phase == "Succeeded"
        creates_no_pods = job.finished or (is_over and not job.of_followers)
        if job.attempt < ended or not creates_no_pods or not (failed or status.completion_time):
            actions.delete_jobs.append(job)
    actions.delete_pods += [p for p in pods if p.attempt <= ended and p.active and not p.failing]
