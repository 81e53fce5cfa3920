"""The one decision function. It reads only the present state, never the event that led to it."""

from piton_operator.decide import attached, display
from piton_operator.decide.attempts import Attempts, has_new_checkpoint
from piton_operator.decide.model import Actions, Observed
from piton_operator.spec import LiveSpec
from piton_operator.status import JobStatus


def decide(seen: Observed) -> Actions:
    # Pods can outlive their TrainingJob, and must still be able to end.
    actions = Actions(
        exits=[(pod, code) for pod in seen.pods if (code := pod.exit_to_relay) is not None],
        delete_pods=list(filter(attached.must_be_replaced, attached.attached_pods(seen))),
    )
    training_job = seen.training_job
    if training_job is None or "deletionTimestamp" in training_job["metadata"]:
        return actions
    live = LiveSpec.model_validate(training_job["spec"])
    old = JobStatus.model_validate(training_job.get("status") or {})
    status = old.updated(observed_generation=training_job["metadata"]["generation"])
    if live.attach:
        status = attached.describe(training_job, status, seen)
    else:
        status = Attempts(training_job, live, seen, actions).advance(status)
    # Adoption or refusal follows at once and writes the status, so this write would be wasted.
    # But adoption no longer looks at the pods of the attempt that ended.
    if actions.launch is None or actions.ends_attempt or has_new_checkpoint(old, status):
        display.propose(actions, old, status, seen)
    return actions
