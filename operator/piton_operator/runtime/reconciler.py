"""Looks at one job, decides, and carries the plan out."""

import asyncio
import logging
from dataclasses import replace
from datetime import UTC, datetime

from piton_operator import names
from piton_operator.builders.attempt import build_job, build_service, trial_pod
from piton_operator.builders.containers import SidecarDefaults
from piton_operator.decide.decision import decide
from piton_operator.decide.display import printable
from piton_operator.decide.model import Actions, Cause, JobEvent, Observed
from piton_operator.decide.objects import BatchJob, Pod
from piton_operator.names import Object
from piton_operator.runtime.api import (
    EVENTS,
    JOBS,
    PODS,
    SERVICES,
    TRAINING_JOBS,
    Api,
    ApiError,
    Kind,
)
from piton_operator.runtime.cache import JobKey, ObjectCache
from piton_operator.runtime.poller import StatusPoller
from piton_operator.spec import RefusedError
from piton_operator.status import JobStatus
from piton_sidecar.contract import EXIT_ANNOTATION

log = logging.getLogger(__name__)

REFUSAL_REASONS = {"quota": "QuotaExceeded", "violates PodSecurity": "PodSecurity"}


class Reconciler:
    def __init__(
        self,
        api: Api,
        cache: ObjectCache,
        poller: StatusPoller,
        defaults: SidecarDefaults,
        *,
        webhook: bool,
    ) -> None:
        self._api, self._cache, self._poller = api, cache, poller
        self._defaults, self._webhook = defaults, webhook
        self._written: dict[JobKey, datetime] = {}

    async def reconcile(self, key: JobKey) -> float | None:
        seen = self._observe(key)
        actions = decide(seen)
        if actions.irreversible:
            await self._refresh(key)
            seen = self._observe(key)
            actions = decide(seen)
        try:
            await self._carry_out(key, seen, actions)
        except RefusedError as error:
            seen = replace(self._observe(key), refusal=Cause(error.reason, str(error)))
            actions = decide(seen)
            if not actions.irreversible:
                await self._carry_out(key, seen, actions)
        if seen.training_job is None:
            self._written.pop(key, None)
        return (actions.wake_at - datetime.now(UTC)).total_seconds() if actions.wake_at else None

    def _observe(self, key: JobKey) -> Observed:
        training_job = self._cache.training_job(key)
        services = {body["metadata"]["name"] for body in self._cache.of(SERVICES, key)}
        return Observed(
            now=datetime.now(UTC).replace(microsecond=0),
            training_job=training_job,
            jobs=[BatchJob(body) for body in self._cache.of(JOBS, key)],
            pods=[Pod(body) for body in self._cache.of(PODS, key)],
            has_service=bool(training_job and names.service_name(training_job) in services),
            reports=self._poller.reports,
            unreachable=self._poller.unreachable,
            warning_events=self._cache.warning_events,
            written=self._written.get(key),
            webhook=self._webhook,
        )

    async def _refresh(self, key: JobKey) -> None:
        """Read the job's objects anew. The Jobs come before the pods that they count."""
        for body in self._cache.of(TRAINING_JOBS, key):
            await self._reread(TRAINING_JOBS, key, body["metadata"]["name"])
        if training_job := self._cache.training_job(key):
            attempt = training_job.get("status", {}).get("attempt", 0)
            if attempt == 0 and not self._cache.of(PODS, key) and not self._cache.of(JOBS, key):
                return
            for number in (attempt, attempt + 1):
                await self._reread(JOBS, key, names.job_name(training_job, number))
        listed = self._api.list(PODS, key.namespace, f"{names.JOB_LABEL}={key.name}")
        await self._cache.replace(PODS, self._cache.of(PODS, key), listed)

    async def _reread(self, kind: Kind, key: JobKey, name: str) -> None:
        known = [b["metadata"] for b in self._cache.of(kind, key) if b["metadata"]["name"] == name]
        body = await self._api.get(kind, key.namespace, name)
        for metadata in known:
            if body is None or body["metadata"]["uid"] != metadata["uid"]:
                self._cache.mark_deleted(kind, metadata["uid"])
        if body:
            self._cache.put(kind, body)

    async def _carry_out(self, key: JobKey, seen: Observed, actions: Actions) -> None:
        await asyncio.gather(*(self._relay_exit(key, pod, code) for pod, code in actions.exits))
        training_job = seen.training_job
        if training_job and actions.status:
            if not await self._write_status(key, training_job, actions.status):
                return
            for event in actions.events:
                await self._post(training_job, event)
        for job in actions.delete_jobs:
            await self._delete(JOBS, job.body)
        await asyncio.gather(*(self._delete(PODS, pod.body) for pod in actions.delete_pods))
        if training_job and actions.create_service:
            await self._create(SERVICES, key, build_service(training_job))
        if training_job and actions.launch:
            await self._launch(key, training_job, actions.launch, has_service=seen.has_service)
        if training_job and actions.expire:
            await self._delete(TRAINING_JOBS, training_job)

    async def _relay_exit(self, key: JobKey, pod: Pod, code: int) -> None:
        patch = {"metadata": {"uid": pod.uid, "annotations": {EXIT_ANNOTATION: str(code)}}}
        try:
            body = await self._api.request("PATCH", PODS.path(key.namespace, pod.name), patch)
        except ApiError as error:
            if error.code != 404:
                raise
            self._cache.mark_deleted(PODS, pod.uid)
        else:
            self._cache.put(PODS, body)

    async def _write_status(self, key: JobKey, training_job: Object, status: JobStatus) -> bool:
        """Only over the version that was read, so that no decision is recorded twice."""
        name = training_job["metadata"]["name"]
        path = TRAINING_JOBS.path(key.namespace, name) + "/status"
        try:
            body = await self._api.request(
                "PUT", path, training_job | {"status": status.as_object()}
            )
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            await self._reread(TRAINING_JOBS, key, name)
            return False
        self._written[key] = datetime.now(UTC).replace(microsecond=0)
        self._cache.put(TRAINING_JOBS, body)
        return True

    async def _post(self, training_job: Object, event: JobEvent) -> None:
        metadata, now = training_job["metadata"], f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        message = printable(event.message)
        log.info("%s/%s: %s: %s", metadata["namespace"], metadata["name"], event.reason, message)
        body = {
            "metadata": {
                "generateName": f"{names.service_name(training_job)}-",
                "namespace": metadata["namespace"],
            },
            "involvedObject": {
                "apiVersion": f"{names.GROUP}/{names.VERSION}",
                "kind": names.KIND,
                **{field: metadata[field] for field in ("name", "namespace", "uid")},
            },
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": message,
            "source": {"component": "piton"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._api.create(EVENTS, body)
        except ApiError as error:
            log.warning(
                "%s/%s: an Event was lost: %s", metadata["namespace"], metadata["name"], error
            )

    async def _delete(self, kind: Kind, body: Object) -> None:
        if ending := await self._api.delete(kind, body):
            self._cache.put(kind, ending)
        else:
            self._cache.mark_deleted(kind, body["metadata"]["uid"])

    async def _create(self, kind: Kind, key: JobKey, body: Object) -> None:
        try:
            self._cache.put(kind, await self._api.create(kind, body))
        except ApiError as error:
            if error.code != 409:
                raise
            await self._reread(kind, key, body["metadata"]["name"])

    async def _launch(
        self, key: JobKey, training_job: Object, number: int, *, has_service: bool
    ) -> None:
        job = build_job(training_job, number, self._defaults)
        try:
            await self._api.create(PODS, trial_pod(job), dryRun="All")
            if BatchJob(job).needs_service and not has_service:
                await self._create(SERVICES, key, build_service(training_job))
            await self._create(JOBS, key, job)
        except ApiError as error:
            if error.code in (0, 401, 409, 429):
                raise
            reason = next((r for text, r in REFUSAL_REASONS.items() if text in str(error)), None)
            fallback = "InvalidTemplate" if error.code in (400, 422) else "Refused"
            raise RefusedError(str(error), reason or fallback) from None
