"""Pods of other controllers. Their owner restarts them; the status only follows along."""

from piton_operator import names
from piton_operator.decide import display, endings
from piton_operator.decide.model import Cause, Observed
from piton_operator.decide.objects import Pod
from piton_operator.names import Object
from piton_operator.spec import RefusedError, read_spec
from piton_operator.status import JobStatus

NO_WEBHOOK = Cause(
    "WebhookDisabled",
    "attach needs the webhook, or labelled pods start without a sidecar; install the Helm chart"
    " with webhook.enabled.",
)
STORED = Cause(endings.STORED.reason, endings.STORED.message)


def attached_pods(seen: Observed) -> list[Pod]:
    return [pod for pod in seen.pods if pod.label(names.ATTACH_LABEL)]


def must_be_replaced(pod: Pod) -> bool:
    """Only a new pod goes through a restore."""
    if not pod.active or pod.stored:
        return False
    if pod.annotation(names.REPLACE_ANNOTATION) and pod.last_ended(pod.trainer):
        return True
    fatal = None if pod.failing else endings.fatal_ending(pod)
    # A hopeless pod that has not begun to train stays, so that its owner does not spin.
    return fatal is not None and (fatal.kind != "permanent" or pod.running(pod.trainer))


def describe(training_job: Object, status: JobStatus, seen: Observed) -> JobStatus:
    problems = [] if seen.webhook else [NO_WEBHOOK]
    try:
        read_spec(training_job)
    except RefusedError as error:
        problems.append(Cause(error.reason, str(error)))
    pods = attached_pods(seen)
    newest = {pod.rank: pod for pod in sorted(pods, key=lambda pod: pod.created)}.values()
    if not all(pod.terminal for pod in pods):
        status = display.with_pods(status, pods, seen, problems)
    elif all(pod.stored for pod in newest) and (pods or status.phase == "Succeeded"):
        status = display.with_progress(status, pods, seen)
        status = status.updated(phase="Succeeded", message=STORED.message)
        status = display.with_causes(status, problems, [], seen.now)
    else:
        name = training_job["metadata"]["name"]
        status = display.with_progress(status, pods, seen).updated(
            phase="Pending", message=f"No pod labelled {names.ATTACH_LABEL}={name} is running."
        )
        failed = [pod for pod in newest if not pod.stored]
        for pod in failed[: display.MAX_CAUSES]:
            if ending := endings.pod_ending(pod, seen.now):
                problems.append(Cause(ending.reason, ending.message))
        status = display.with_causes(status, problems, [], seen.now)
    succeeded = status.phase == "Succeeded"
    return display.with_condition(status, "Succeeded", succeeded or None, STORED, seen.now)
