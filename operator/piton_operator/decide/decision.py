"""The one decision function. It reads only the present state, never the event that led to it."""

from piton_operator.decide import attached, display, limits, replacement
from piton_operator.decide.attempts import Attempts
from piton_operator.decide.model import Actions, JobEvent, Observed
from piton_operator.spec import LiveSpec, storage_defaults
from piton_operator.status import JobStatus


def decide(seen: Observed) -> Actions:
    # Pods can outlive their TrainingJob, and must still be able to end.
    actions = Actions(
        exits=[(pod, code) for pod in seen.pods if (code := pod.exit_to_relay) is not None],
        gone=list(replacement.gone_predecessors(seen)),
    )
    for pod, cause in replacement.pods_to_replace(seen, actions):
        actions.delete_pods.append(pod)
        actions.events.append(JobEvent(*cause, warning=True))
    training_job = seen.training_job
    if training_job is None or "deletionTimestamp" in training_job["metadata"]:
        return actions
    live = LiveSpec.model_validate(training_job["spec"])
    old = JobStatus.model_validate(training_job.get("status") or {})
    status = old.updated(
        observed_generation=training_job["metadata"]["generation"],
        storage_defaults=storage_defaults(training_job, seen.storage_defaults) or None,
    )
    if live.attach:
        status = attached.describe(training_job, status, seen, actions)
    else:
        status = Attempts(training_job, live, seen, actions).advance(status)
    status = limits.with_active_time(status, seen.now)
    # A launch is followed at once by a pass that writes the status, so this write would be wasted.
    # But that pass no longer sees what has just ended.
    if actions.launch is None or actions.events or display.has_new_checkpoint(old, status):
        display.propose(actions, old, status, seen)
    return actions
