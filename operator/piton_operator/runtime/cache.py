"""The objects as last seen, grouped by the TrainingJob that they belong to.

It may lag or miss an event, so nothing irreversible rests on it alone.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

from piton_operator import names
from piton_operator.decide.model import Cause
from piton_operator.names import JOBS, PODS, SERVICES, TRAINING_JOBS, Object, ResourceType

KINDS = (TRAINING_JOBS, JOBS, PODS, SERVICES)
SHOWN_REASONS = {"FailedAttachVolume", "FailedCreate", "FailedCreatePodSandBox", "FailedMount"}
MAX_REMEMBERED = 5000
KEPT_SPEC = (
    "backoffLimitPerIndex",
    "completions",
    "restartPolicy",
    "suspend",
    "terminationGracePeriodSeconds",
)


class JobKey(NamedTuple):
    namespace: str
    name: str
    """As a label's value."""


def key_of(kind: ResourceType, body: Object) -> JobKey | None:
    metadata = body["metadata"]
    if kind == TRAINING_JOBS:
        return JobKey(metadata["namespace"], names.label_value(metadata["name"]))
    name = metadata.get("labels", {}).get(names.JOB_LABEL)
    return JobKey(metadata["namespace"], name) if name else None


def _needed_fields(kind: ResourceType, body: Object) -> Object:
    metadata = {key: value for key, value in body["metadata"].items() if key != "managedFields"}
    if kind == TRAINING_JOBS:
        return body | {"metadata": metadata}
    spec = {key: body["spec"][key] for key in KEPT_SPEC if key in body["spec"]}
    for container in body["spec"].get("initContainers", []):
        if container["name"] == names.SIDECAR and container.get("ports"):
            fields = ("name", "ports", "securityContext")
            spec["initContainers"] = [{key: container[key] for key in fields if key in container}]
    return {"metadata": metadata, "spec": spec, "status": body.get("status", {})}


def _version(body: Object) -> int:
    return int(body["metadata"]["resourceVersion"])


class ObjectCache:
    def __init__(self, changed: Callable[[JobKey], None]) -> None:
        self._changed = changed
        self._objects: dict[ResourceType, dict[JobKey, dict[str, Object]]] = {
            kind: {} for kind in KINDS
        }
        self._keys: dict[str, JobKey] = {}
        self._deleted: OrderedDict[str, None] = OrderedDict()
        self.warning_events: OrderedDict[str, Cause] = OrderedDict()

    def of(self, kind: ResourceType, key: JobKey) -> list[Object]:
        return list(self._objects[kind].get(key, {}).values())

    def all(self, kind: ResourceType) -> Iterator[tuple[JobKey, Object]]:
        for key, group in self._objects[kind].items():
            for body in group.values():
                yield key, body

    def training_job(self, key: JobKey) -> Object | None:
        return max(self.of(TRAINING_JOBS, key), key=_version, default=None)

    def put(self, kind: ResourceType, body: Object) -> None:
        uid, key = body["metadata"]["uid"], key_of(kind, body)
        if key is None or uid in self._deleted:
            return
        if self._keys.get(uid, key) != key:
            self.forget(kind, uid)
        group = self._objects[kind].setdefault(key, {})
        if uid not in group or _version(group[uid]) < _version(body):
            group[uid], self._keys[uid] = _needed_fields(kind, body), key
            self._changed(key)

    async def replace(
        self, kind: ResourceType, known: list[Object], listed: AsyncIterator[Object]
    ) -> None:
        """Take in a listing, and forget what was known before it began and is not in it."""
        gone = {body["metadata"]["uid"] for body in known}
        async for body in listed:
            gone.discard(body["metadata"]["uid"])
            self.put(kind, body)
        for uid in gone:
            self.forget(kind, uid)

    def forget(self, kind: ResourceType, uid: str) -> None:
        if key := self._keys.pop(uid, None):
            group = self._objects[kind][key]
            del group[uid]
            if not group:
                del self._objects[kind][key]
            self._changed(key)

    def mark_deleted(self, kind: ResourceType, uid: str) -> None:
        """Forget it for good, whatever late answers still carry it."""
        self.forget(kind, uid)
        self._deleted[uid] = None
        if len(self._deleted) > MAX_REMEMBERED:
            self._deleted.popitem(last=False)

    def put_warning_event(self, event: Object) -> None:
        """Some causes, such as a missing Secret, appear nowhere but in an Event."""
        uid = event.get("involvedObject", {}).get("uid")
        if not uid or event.get("reason") not in SHOWN_REASONS:
            return
        self.warning_events[uid] = Cause(event["reason"], event.get("message", "")[:1024])
        self.warning_events.move_to_end(uid)
        if len(self.warning_events) > MAX_REMEMBERED:
            self.warning_events.popitem(last=False)
        if uid in self._keys:
            self._changed(self._keys[uid])
