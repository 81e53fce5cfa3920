"""A job with a template: one Job for each attempt, one attempt at a time.

A crash between any two steps is harmless. An attempt's Job has a fixed name, so it is created
once, and is adopted if the status lags. An attempt's end is written to the status before anything
is deleted, so it is counted once and its cause is not lost.
"""

from collections.abc import Sequence
from datetime import timedelta

from piton_operator import names
from piton_operator.decide import display, endings
from piton_operator.decide.endings import DISRUPTED, Ending
from piton_operator.decide.model import Actions, Cause, JobEvent, Observed
from piton_operator.decide.objects import BatchJob, Pod
from piton_operator.names import Object
from piton_operator.spec import LiveSpec, frozen_hash
from piton_operator.status import EndedAttempt, JobStatus

FIRST_BACKOFF_SECONDS = 5
MAX_BACKOFF_SECONDS = 300
SHORTEST_ATTEMPT = timedelta(seconds=10)
"""Paces a job whose pods are disrupted as soon as they appear."""
RETRY_REFUSED = timedelta(seconds=10)

SUSPENDED = Ending("suspension", "Suspended", "spec.suspend is set.")
EDITED = Ending("suspension", "Edited", "The attempt could not start, and the spec was edited.")
REQUESTED = (SUSPENDED.reason, EDITED.reason)
"""Endings that are neither a failure nor a restart."""
RUN_FINISHED = Cause("RunFinished", "The run that these pods follow has finished.")
NO_CHECKPOINT = Cause(
    "NothingSaved", "The run has no checkpoint; check that the trainer saves in checkpoints.path."
)
TO_RUN_AGAIN = "To run it again, delete the TrainingJob and apply it anew."


class Attempts:
    def __init__(
        self, training_job: Object, live: LiveSpec, seen: Observed, actions: Actions
    ) -> None:
        self.training_job, self.live, self.seen, self.actions = training_job, live, seen, actions
        self.now = seen.now
        uid = training_job["metadata"]["uid"]
        self.jobs = [job for job in seen.jobs if job.label(names.UID_LABEL) == uid]
        self.pods = [pod for pod in seen.pods if pod.label(names.UID_LABEL) == uid]

    def advance(self, status: JobStatus) -> JobStatus:
        if status.completion_time is None:
            status = self._adopt(status)
        if status.attempt and _last_ended(status) < status.attempt:
            status = self._supervise(status)
        if status.completion_time:
            status = self._rest(status)
        elif _last_ended(status) == status.attempt:
            status = self._prepare_next(status)
        self._clean_up(status)
        return status

    def _pods_of(self, attempt: int) -> list[Pod]:
        return [pod for pod in self.pods if pod.attempt == attempt]

    def _adopt(self, status: JobStatus) -> JobStatus:
        newest = max((item.attempt for item in (*self.jobs, *self.pods)), default=0)
        if newest <= status.attempt:
            return status
        name = names.job_name(self.training_job, newest)
        self.actions.events.append(JobEvent("AttemptCreated", f"Created Job {name}."))
        return status.updated(
            attempt=newest,
            job_name=name,
            next_attempt_time=None,
            restored_from=None,
            start_time=status.start_time or self.now,
        )

    def _supervise(self, status: JobStatus) -> JobStatus:
        job = next((job for job in self.jobs if job.attempt == status.attempt), None)
        pods = self._pods_of(status.attempt)
        if job and job.resumed:
            # These were deleted by the queue's suspension, which is no fault.
            pods = [p for p in pods if not (p.disrupted_at and p.disrupted_at <= job.resumed)]
        before, status = status, display.with_progress(status, pods, self.seen)
        if has_new_checkpoint(before, status):
            status = status.updated(failures=0)

        if job is None or job.deleting:
            ending = Ending("disruption", DISRUPTED, f"Job {status.job_name} was deleted.")
            return self._end(status, endings.STORED if job and job.complete else ending, job)
        if job.of_followers:
            status = self._watch_writer(status, pods)
        ending = self._ending(status, job, pods) or (SUSPENDED if self.live.suspend else None)
        if ending:
            return self._end(status, ending, job)
        return self._describe_attempt(status, job, pods)

    def _ending(self, status: JobStatus, job: BatchJob, pods: Sequence[Pod]) -> Ending | None:
        if job.queued:
            return None
        if not job.of_followers:
            return endings.trainers_ending(job, pods, self.now, self.actions)
        if finished := status.condition("RunFinished"):
            grace = max(pod.grace_seconds for pod in pods)
            deadline = finished.last_transition_time + timedelta(seconds=grace)
            if self.now >= deadline:
                return Ending("success", *RUN_FINISHED)
            self.actions.wake(deadline)
        return endings.followers_ending(job, pods)

    def _watch_writer(self, status: JobStatus, pods: Sequence[Pod]) -> JobStatus:
        """Every follower must have started and seen the end: each is owed the last checkpoint."""
        live = [pod for pod in pods if pod.active]
        finished = bool(live) and all(
            (report := self.seen.reports.get(pod.uid))
            and report.writer == "finished"
            and pod.running(pod.trainer)
            for pod in live
        )
        return display.with_condition(
            status, "RunFinished", finished or None, RUN_FINISHED, self.now
        )

    def _describe_attempt(self, status: JobStatus, job: BatchJob, pods: Sequence[Pod]) -> JobStatus:
        self.actions.create_service = job.needs_service and not self.seen.has_service
        if job.queued:
            message = f"Job {job.name} is suspended until its queue admits it."
            status = status.updated(phase="Queued", message=message)
            return display.with_causes(status, [], [], self.now)
        problems, warnings = [], []
        if len(pods) < job.nodes and job.uid in self.seen.warning_events:
            problems.append(self.seen.warning_events[job.uid])
        if job.of_followers:
            self.actions.delete_pods += [p for p in pods if p.active and endings.fatal_ending(p)]
            status = status.updated(restarts=max(status.restarts, job.status.get("failed", 0)))
            if lost := job.status.get("failedIndexes"):
                problems.append(Cause("FollowerFailed", f"Follower {lost} used up maxRestarts."))
        if status.failures and (last := status.last_attempt) and last.reason not in REQUESTED:
            message = f"No new checkpoint since attempt {last.number} ended: {last.message}"
            warnings.append(Cause("Retrying", message))
        if job.annotation(names.SPEC_ANNOTATION) != frozen_hash(self.training_job):
            if self._cannot_start(job, problems):
                return self._end(status, EDITED, job)
            message = "The spec was edited. It applies to the next attempt, or after a suspension."
            warnings.append(Cause("EditPending", message))
        return display.with_pods(status, pods, self.seen, problems, warnings)

    def _cannot_start(self, job: BatchJob, problems: Sequence[Cause]) -> bool:
        """No trainer has run, so no work can be lost. A wait for others is no fault."""
        pods = self._pods_of(job.attempt)
        if any(pod.running(pod.trainer) or pod.last_ended(pod.trainer) for pod in pods):
            return False
        causes = [*problems, *display.gather_problems([p for p in pods if p.active], self.seen)]
        return any(not cause.reason.startswith("WaitingFor") for cause in causes)

    def _end(self, status: JobStatus, ending: Ending, job: BatchJob | None) -> JobStatus:
        self.actions.ends_attempt = True
        cause = Cause(ending.reason, display.printable(ending.message))
        record = EndedAttempt(
            number=status.attempt, reason=cause.reason, message=cause.message, time=self.now
        )
        status = display.with_condition(status, "RunFinished", None, cause, self.now)
        status = status.updated(
            last_attempt=record,
            failures=status.failures + (ending.kind in ("failure", "permanent")),
        )
        if ending.kind == "success":
            if empty := self._saved_nothing(status) or None:
                cause = Cause(cause.reason, "The job finished, but no checkpoint was saved.")
            status = self._finish(status, "Succeeded", cause)
            return display.with_condition(status, "Warning", empty, NO_CHECKPOINT, self.now)
        self.actions.events.append(JobEvent(*cause, warning=ending.kind != "suspension"))
        if ending.kind == "suspension":
            return status
        if ending.kind == "permanent":
            return self._fail(status, cause)
        if ending.kind == "disruption":
            start = max(self.now, job.created + SHORTEST_ATTEMPT) if job else self.now
        elif status.failures > self.live.max_restarts:
            message = f"{cause.message} That is failure {status.failures} with no new checkpoint."
            return self._fail(status, Cause("TooManyFailures", message))
        else:
            backoff = min(FIRST_BACKOFF_SECONDS * 2 ** (status.failures - 1), MAX_BACKOFF_SECONDS)
            start = self.now + timedelta(seconds=backoff)
        return status.updated(restarts=status.restarts + 1, next_attempt_time=start)

    def _saved_nothing(self, status: JobStatus) -> bool:
        """Only on the word of node 0's sidecar. A pod that is gone leaves it unknown."""
        spec = self.training_job["spec"]
        expected = "checkpoints" in spec and spec.get("role") != "Follower"
        told = any(pod.rank == 0 and pod.outcome for pod in self._pods_of(status.attempt))
        return expected and told and status.last_checkpoint is None

    def _fail(self, status: JobStatus, cause: Cause) -> JobStatus:
        message = f"{cause.message.rstrip('.')}. {TO_RUN_AGAIN}"
        return self._finish(status, "Failed", Cause(cause.reason, message))

    def _finish(self, status: JobStatus, phase: str, cause: Cause) -> JobStatus:
        self.actions.events.append(JobEvent(phase, cause.message, warning=phase == "Failed"))
        status = status.updated(
            phase=phase, message=cause.message, completion_time=self.now, conditions=[]
        )
        return display.with_condition(status, phase, True, cause, self.now)

    def _rest(self, status: JobStatus) -> JobStatus:
        ttl = self.live.ttl_seconds_after_finished
        if ttl is not None and status.completion_time:
            expiry = status.completion_time + timedelta(seconds=ttl)
            self.actions.expire = self.now >= expiry
            if not self.actions.expire:
                self.actions.wake(expiry)
        status = display.with_progress(status, self._pods_of(status.attempt), self.seen)
        return status.updated(pending_bytes=None)

    def _prepare_next(self, status: JobStatus) -> JobStatus:
        before = status
        status = display.with_progress(status, self._pods_of(status.attempt), self.seen)
        last = status.last_attempt
        if last and has_new_checkpoint(before, status):
            # It belongs to the attempt that ended, so that attempt's own failure still counts.
            if last.reason in (DISRUPTED, *REQUESTED):
                status = status.updated(failures=0)
            else:
                start = last.time + timedelta(seconds=FIRST_BACKOFF_SECONDS)
                status = status.updated(failures=1, next_attempt_time=start)
        restarting = last is not None and last.reason not in REQUESTED
        status = status.updated(
            phase="Restarting" if restarting else "Pending",
            message=last.message if last and restarting else None,
        )
        problems = []
        if unfinished := self._unfinished_pods():
            waiting = f"Waiting for pod {unfinished[0].name} to end."
            status = status.updated(message=f"{status.message or ''} {waiting}".strip())
            problems = display.gather_problems(unfinished, self.seen)
        if self.live.suspend:
            status = status.updated(
                phase="Suspended", message=status.message if unfinished else None
            )
        elif status.next_attempt_time and self.now < status.next_attempt_time:
            self.actions.wake(status.next_attempt_time)
        elif self.seen.refusal:
            problems = [self.seen.refusal]
            self.actions.wake(self.now + RETRY_REFUSED)
        elif not unfinished:
            self.actions.launch = status.attempt + 1
        return display.with_causes(status, problems, [], self.now)

    def _unfinished_pods(self) -> list[Pod]:
        unfinished = []
        for pod in self.pods:
            deadline = pod.assumed_gone_at
            if not pod.terminal and (deadline is None or self.now < deadline):
                unfinished.append(pod)
                if deadline:
                    self.actions.wake(deadline)
        return unfinished

    def _clean_up(self, status: JobStatus) -> None:
        """Stop what belongs to ended attempts. The last to fail keeps its pods, for their logs."""
        ended = max(_last_ended(status), status.attempt - 1)
        for job in self.jobs:
            if job.attempt > ended or job.deleting:
                continue
            pods = self._pods_of(job.attempt)
            has_failed_pod = any(pod.failing and not pod.deleting for pod in pods)
            # Once one of its pods has failed, a Job of trainers creates no other.
            creates_no_pods = job.finished or (
                has_failed_pod and not job.of_followers and not self.actions.launch
            )
            creates_no_pods = creates_no_pods or (
                status.phase == "Succeeded" and not job.of_followers
            )
            if (
                job.attempt < ended
                or not creates_no_pods
                or not (has_failed_pod or status.completion_time)
            ):
                self.actions.delete_jobs.append(job)
        self.actions.delete_pods += [
            pod for pod in self.pods if pod.attempt <= ended and pod.active and not pod.failing
        ]


def has_new_checkpoint(old: JobStatus, new: JobStatus) -> bool:
    before, after = old.last_checkpoint, new.last_checkpoint
    return after is not None and (before is None or before.id != after.id)


def _last_ended(status: JobStatus) -> int:
    return status.last_attempt.number if status.last_attempt else 0
