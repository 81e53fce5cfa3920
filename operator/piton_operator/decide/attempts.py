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
from piton_operator.decide.model import Event, Note, Observed, Plan
from piton_operator.decide.objects import Job, Pod
from piton_operator.names import Object
from piton_operator.spec import Policy, frozen_hash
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
RUN_FINISHED = Note("RunFinished", "The run that these pods follow has finished.")
NO_CHECKPOINT = Note(
    "NothingSaved", "The run has no checkpoint; check that the trainer saves in checkpoints.path."
)
TO_RUN_AGAIN = "To run it again, delete the TrainingJob and apply it anew."


class Attempts:
    def __init__(self, training_job: Object, policy: Policy, seen: Observed, plan: Plan) -> None:
        self.training_job, self.policy, self.seen, self.plan = training_job, policy, seen, plan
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
        self._clear_away(status)
        return status

    def _pods_of(self, attempt: int) -> list[Pod]:
        return [pod for pod in self.pods if pod.attempt == attempt]

    def _adopt(self, status: JobStatus) -> JobStatus:
        newest = max((item.attempt for item in (*self.jobs, *self.pods)), default=0)
        if newest <= status.attempt:
            return status
        name = names.job_name(self.training_job, newest)
        self.plan.events.append(Event("AttemptCreated", f"Created Job {name}."))
        return status.but(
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
            status = status.but(failures=0)

        if job is None or job.deleting:
            ending = Ending("disruption", DISRUPTED, f"Job {status.job_name} was deleted.")
            return self._end(status, endings.STORED if job and job.complete else ending, job)
        if job.of_followers:
            status = self._watch_writer(status, pods)
        verdict = self._ending(status, job, pods) or (SUSPENDED if self.policy.suspend else None)
        if verdict:
            return self._end(status, verdict, job)
        return self._carry_on(status, job, pods)

    def _ending(self, status: JobStatus, job: Job, pods: Sequence[Pod]) -> Ending | None:
        if job.queued:
            return None
        if not job.of_followers:
            return endings.trainers_ending(job, pods, self.now, self.plan)
        if finished := status.condition("RunFinished"):
            grace = max(pod.grace_seconds for pod in pods)
            deadline = finished.last_transition_time + timedelta(seconds=grace)
            if self.now >= deadline:
                return Ending("success", *RUN_FINISHED)
            self.plan.wake(deadline)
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

    def _carry_on(self, status: JobStatus, job: Job, pods: Sequence[Pod]) -> JobStatus:
        self.plan.create_service = job.needs_service and not self.seen.has_service
        if job.queued:
            message = f"Job {job.name} is suspended until its queue admits it."
            status = status.but(phase="Queued", message=message)
            return display.with_notes(status, [], [], self.now)
        faults, cautions = [], []
        if len(pods) < job.nodes and job.uid in self.seen.complaints:
            faults.append(self.seen.complaints[job.uid])
        if job.of_followers:
            self.plan.delete_pods += [p for p in pods if p.active and endings.fatal_ending(p)]
            status = status.but(restarts=max(status.restarts, job.status.get("failed", 0)))
            if lost := job.status.get("failedIndexes"):
                faults.append(Note("FollowerFailed", f"Follower {lost} used up maxRestarts."))
        if status.failures and (last := status.last_attempt) and last.reason not in REQUESTED:
            message = f"No new checkpoint since attempt {last.number} ended: {last.message}"
            cautions.append(Note("Retrying", message))
        if job.annotation(names.SPEC_ANNOTATION) != frozen_hash(self.training_job):
            if self._cannot_start(job, faults):
                return self._end(status, EDITED, job)
            message = "The spec was edited. It applies to the next attempt, or after a suspension."
            cautions.append(Note("EditPending", message))
        return display.with_pods(status, pods, self.seen, faults, cautions)

    def _cannot_start(self, job: Job, faults: Sequence[Note]) -> bool:
        """No trainer has run, so no work can be lost. A wait for others is no fault."""
        pods = self._pods_of(job.attempt)
        if any(pod.running(pod.trainer) or pod.last_ended(pod.trainer) for pod in pods):
            return False
        notes = [*faults, *display.gather_problems([p for p in pods if p.active], self.seen)]
        return any(not note.reason.startswith("WaitingFor") for note in notes)

    def _end(self, status: JobStatus, ending: Ending, job: Job | None) -> JobStatus:
        self.plan.ends_attempt = True
        note = Note(ending.reason, display.plain(ending.message))
        record = EndedAttempt(
            number=status.attempt, reason=note.reason, message=note.message, time=self.now
        )
        status = display.with_condition(status, "RunFinished", None, note, self.now)
        status = status.but(
            last_attempt=record,
            failures=status.failures + (ending.kind in ("failure", "hopeless")),
        )
        if ending.kind == "success":
            if empty := self._saved_nothing(status) or None:
                note = Note(note.reason, "The job finished, but no checkpoint was saved.")
            status = self._finish(status, "Succeeded", note)
            return display.with_condition(status, "Warning", empty, NO_CHECKPOINT, self.now)
        self.plan.events.append(Event(*note, warning=ending.kind != "suspension"))
        if ending.kind == "suspension":
            return status
        if ending.kind == "hopeless":
            return self._fail(status, note)
        if ending.kind == "disruption":
            start = max(self.now, job.created + SHORTEST_ATTEMPT) if job else self.now
        elif status.failures > self.policy.max_restarts:
            message = f"{note.message} That is failure {status.failures} with no new checkpoint."
            return self._fail(status, Note("TooManyFailures", message))
        else:
            backoff = min(FIRST_BACKOFF_SECONDS * 2 ** (status.failures - 1), MAX_BACKOFF_SECONDS)
            start = self.now + timedelta(seconds=backoff)
        return status.but(restarts=status.restarts + 1, next_attempt_time=start)

    def _saved_nothing(self, status: JobStatus) -> bool:
        """Only on the word of node 0's sidecar. A pod that is gone leaves it unknown."""
        spec = self.training_job["spec"]
        expected = "checkpoints" in spec and spec.get("role") != "Follower"
        told = any(pod.rank == 0 and pod.outcome for pod in self._pods_of(status.attempt))
        return expected and told and status.last_checkpoint is None

    def _fail(self, status: JobStatus, note: Note) -> JobStatus:
        message = f"{note.message.rstrip('.')}. {TO_RUN_AGAIN}"
        return self._finish(status, "Failed", Note(note.reason, message))

    def _finish(self, status: JobStatus, phase: str, note: Note) -> JobStatus:
        self.plan.events.append(Event(phase, note.message, warning=phase == "Failed"))
        status = status.but(
            phase=phase, message=note.message, completion_time=self.now, conditions=[]
        )
        return display.with_condition(status, phase, True, note, self.now)

    def _rest(self, status: JobStatus) -> JobStatus:
        ttl = self.policy.ttl_seconds_after_finished
        if ttl is not None and status.completion_time:
            expiry = status.completion_time + timedelta(seconds=ttl)
            self.plan.expire = self.now >= expiry
            if not self.plan.expire:
                self.plan.wake(expiry)
        status = display.with_progress(status, self._pods_of(status.attempt), self.seen)
        return status.but(pending_bytes=None)

    def _prepare_next(self, status: JobStatus) -> JobStatus:
        before = status
        status = display.with_progress(status, self._pods_of(status.attempt), self.seen)
        last = status.last_attempt
        if last and has_new_checkpoint(before, status):
            # It belongs to the attempt that ended, so that attempt's own failure still counts.
            if last.reason in (DISRUPTED, *REQUESTED):
                status = status.but(failures=0)
            else:
                start = last.time + timedelta(seconds=FIRST_BACKOFF_SECONDS)
                status = status.but(failures=1, next_attempt_time=start)
        restarting = last is not None and last.reason not in REQUESTED
        status = status.but(
            phase="Restarting" if restarting else "Pending",
            message=last.message if last and restarting else None,
        )
        faults = []
        if lingering := self._lingering_pods():
            waiting = f"Waiting for pod {lingering[0].name} to end."
            status = status.but(message=f"{status.message or ''} {waiting}".strip())
            faults = display.gather_problems(lingering, self.seen)
        if self.policy.suspend:
            status = status.but(phase="Suspended", message=status.message if lingering else None)
        elif status.next_attempt_time and self.now < status.next_attempt_time:
            self.plan.wake(status.next_attempt_time)
        elif self.seen.refusal:
            faults = [self.seen.refusal]
            self.plan.wake(self.now + RETRY_REFUSED)
        elif not lingering:
            self.plan.launch = status.attempt + 1
        return display.with_notes(status, faults, [], self.now)

    def _lingering_pods(self) -> list[Pod]:
        lingering = []
        for pod in self.pods:
            deadline = pod.given_up_at
            if not pod.terminal and (deadline is None or self.now < deadline):
                lingering.append(pod)
                if deadline:
                    self.plan.wake(deadline)
        return lingering

    def _clear_away(self, status: JobStatus) -> None:
        """Stop what belongs to ended attempts. The last to fail keeps its pods, for their logs."""
        ended = max(_last_ended(status), status.attempt - 1)
        for job in self.jobs:
            if job.attempt > ended or job.deleting:
                continue
            pods = self._pods_of(job.attempt)
            evidence = any(pod.failing and not pod.deleting for pod in pods)
            # Once one of its pods has failed, a Job of trainers creates no other.
            spent = job.finished or (evidence and not job.of_followers and not self.plan.launch)
            spent = spent or (status.phase == "Succeeded" and not job.of_followers)
            if job.attempt < ended or not spent or not (evidence or status.completion_time):
                self.plan.delete_jobs.append(job)
        self.plan.delete_pods += [
            pod for pod in self.pods if pod.attempt <= ended and pod.active and not pod.failing
        ]


def has_new_checkpoint(old: JobStatus, new: JobStatus) -> bool:
    before, after = old.last_checkpoint, new.last_checkpoint
    return after is not None and (before is None or before.id != after.id)


def _last_ended(status: JobStatus) -> int:
    return status.last_attempt.number if status.last_attempt else 0
