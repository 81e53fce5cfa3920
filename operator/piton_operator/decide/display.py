"""The part of the status that describes the pods, and when a status is worth writing."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta

from piton_operator import names
from piton_operator.decide import problems
from piton_operator.decide.model import Event, Note, Observed, Plan
from piton_operator.decide.objects import Pod
from piton_operator.status import Checkpoint, Condition, JobStatus, Phase
from piton_sidecar.contract import CheckpointInfo

PROGRESS_INTERVAL = timedelta(seconds=30)
TICKING = re.compile(r"[0-9.]+ ?(m?s|seconds|min|minutes|bytes|[kKMGT]?i?B)\b")
MAX_NOTES = 4
MAX_TEXT = 1024
LEAST_ADVANCED_FIRST: list[Phase] = [
    "Pending",
    "WaitingForLock",
    "Starting",
    "Restoring",
    "WaitingForNodes",
    "Running",
    "Finishing",
]


def plain(text: str) -> str:
    """Text from a pod must not steer a terminal."""
    cleaned = "".join(char if char.isprintable() else " " for char in text[:MAX_TEXT])
    return cleaned if len(text) <= MAX_TEXT else f"{cleaned[:-3]}..."


def with_condition(
    status: JobStatus, kind: str, holds: bool | None, note: Note, now: datetime
) -> JobStatus:
    """Set a condition, or remove it when `holds` is None."""
    old = status.condition(kind)
    others = [item for item in status.conditions if item.type != kind]
    if holds is None:
        return status.but(conditions=others)
    new = Condition(
        type=kind,
        status="True" if holds else "False",
        reason=note.reason,
        message=note.message,
        last_transition_time=old.last_transition_time if old and old.status == str(holds) else now,
    )
    return status.but(conditions=sorted([*others, new], key=lambda item: item.type))


def with_notes(
    status: JobStatus, faults: Sequence[Note], cautions: Sequence[Note], now: datetime
) -> JobStatus:
    status = with_condition(status, "Healthy", not faults, _summary(faults), now)
    status = with_condition(status, "Warning", True if cautions else None, _summary(cautions), now)
    return status.but(message=plain(faults[0].message)) if faults else status


def _summary(notes: Sequence[Note]) -> Note:
    if not notes:
        return Note("NoProblem", "")
    first, *rest = notes[:MAX_NOTES]
    parts = [plain(first.message), *(plain(f"{note.reason}: {note.message}") for note in rest)]
    if len(notes) > MAX_NOTES:
        parts.append(f"and {len(notes) - MAX_NOTES} more")
    return Note(first.reason, " | ".join(parts))


def with_pods(
    status: JobStatus,
    pods: Sequence[Pod],
    seen: Observed,
    faults: Iterable[Note] = (),
    cautions: Iterable[Note] = (),
) -> JobStatus:
    """Describe the pods of the launch that is under way."""
    live = sorted((pod for pod in pods if pod.active), key=lambda pod: (pod.rank, pod.name))
    phases = [_phase(pod, seen) for pod in live]
    phase = min(phases, key=LEAST_ADVANCED_FIRST.index, default="Finishing" if pods else "Pending")
    status = with_progress(status, pods, seen).but(phase=phase, message=_held_open(live))
    return with_notes(
        status,
        [*faults, *gather_problems(live, seen)],
        [*_gather(live, seen, problems.warnings), *cautions],
        seen.now,
    )


def gather_problems(pods: Sequence[Pod], seen: Observed) -> list[Note]:
    return _gather(pods, seen, problems.problems)


def _gather(
    pods: Sequence[Pod], seen: Observed, source: Callable[[Pod, Observed], Iterator[Note]]
) -> list[Note]:
    """Each distinct note once, with the nodes that have it. Mere waits for others come last."""
    ranks: dict[Note, list[int]] = {}
    for pod in pods:
        for note in source(pod, seen):
            ranks.setdefault(note, []).append(pod.rank)
    notes = []
    for note, where in ranks.items():
        more = f" and {len(where) - 1} more" if len(where) > 1 else ""
        prefix = f"Node {where[0]}{more}: " if len(pods) > 1 else ""
        notes.append(Note(note.reason, prefix + note.message))
    return sorted(notes, key=lambda note: note.reason.startswith("WaitingForNode"))


def _phase(pod: Pod, seen: Observed) -> Phase:
    if pod.ended(pod.trainer):
        return "Finishing"
    if pod.running(pod.trainer):
        return "Running"
    if not pod.condition("PodScheduled"):
        return "Pending"
    report = seen.reports.get(pod.uid)
    reported = report.phase if report and report.phase != "Running" else None
    return next((phase for phase in LEAST_ADVANCED_FIRST if phase == reported), "Starting")


def _held_open(pods: Sequence[Pod]) -> str | None:
    for pod in pods:
        running = [item["name"] for item in pod.regular_containers if pod.running(item["name"])]
        if pod.stored and running:
            return f"Everything is stored. Waiting for container {running[0]} to exit."
        if (code := pod.exit_code(pod.trainer)) is not None and not pod.ended(names.FINISH):
            return f"The trainer in pod {pod.name} exited with status {code}. Storing its files."
    return None


def with_progress(status: JobStatus, pods: Sequence[Pod], seen: Observed) -> JobStatus:
    reports = [report for pod in pods if (report := seen.reports.get(pod.uid))]
    status = status.but(pending_bytes=min(sum(r.pending_bytes for r in reports), 2**63 - 1) or None)
    # One pod speaks for all, or the status would flap between their views.
    leader = min(pods, key=lambda p: (p.rank, not p.active, -p.created.timestamp()), default=None)
    if leader is None or (leader.rank and leader.attempt):
        return status
    report, outcome = seen.reports.get(leader.uid), leader.outcome
    # The last poll is older than the outcome, unless the sidecar has started again since.
    ended = leader.ended(names.SIDECAR) or leader.ended(names.FINISH)
    sources = (outcome, report) if ended else (report, outcome)
    if newest := next((s.last_checkpoint for s in sources if s and s.last_checkpoint), None):
        status = status.but(last_checkpoint=_checkpoint(newest))
    if report and report.restored:
        status = status.but(restored_from=_checkpoint(report.restored))
    return status.but(layout=plain(report.layout)) if report and report.layout else status


def _checkpoint(info: CheckpointInfo) -> Checkpoint:
    # Kubernetes refuses some times that Python accepts, such as an offset with seconds.
    time = datetime.fromtimestamp(min(max(info.time.timestamp(), 0), 2**33) // 1, UTC)
    return Checkpoint(
        id=plain(info.id), name=plain(info.name), step=info.step, bytes=info.bytes, time=time
    )


def propose(plan: Plan, old: JobStatus, new: JobStatus, seen: Observed) -> None:
    """Write what changed at once, and mere progress now and then."""
    if new == old:
        return
    if _essence(new) == _essence(old) and seen.written:
        due = seen.written + PROGRESS_INTERVAL
        if seen.now < due:
            plan.wake(due)
            return
    plan.status = new
    plan.events += _events(old, new)


def _essence(status: JobStatus) -> object:
    """Without the figures that tick, such as the seconds in a message."""
    text = status.but(pending_bytes=None, message=None, conditions=[])
    notes = [(c.type, c.status, c.reason, TICKING.sub("", c.message)) for c in status.conditions]
    return text, notes, TICKING.sub("", status.message or "")


def _events(old: JobStatus, new: JobStatus) -> Iterator[Event]:
    if new.restored_from and new.restored_from != old.restored_from:
        yield Event("Restored", f"Resuming from {new.restored_from.name}.")
    if new.phase != old.phase and new.phase in ("Queued", "Running"):
        yield Event(new.phase, new.message or "The trainer has started.")
    for kind, alarming in (("Healthy", "False"), ("Warning", "True")):
        before, after = old.condition(kind), new.condition(kind)
        if after and after.status == alarming and (not before or before.reason != after.reason):
            yield Event(after.reason, after.message, warning=True)
