"""Admission of pods labelled piton.dev/attach.

kopf serves it and rereads its certificate. Its handlers are not used: they spend as long on
deriving a minimal patch as all the rest takes.
"""

import asyncio
import base64
import json
import re
import time
from collections import OrderedDict
from typing import Any, NamedTuple

import kopf

from piton_operator import names
from piton_operator.builders.attach import attach, controller
from piton_operator.builders.containers import SidecarDefaults
from piton_operator.builders.inject import is_injected
from piton_operator.names import Object
from piton_operator.runtime import metrics
from piton_operator.runtime.api import JOBS, TRAINING_JOBS, Api, ApiError, Kind
from piton_operator.spec import OBJECT_NAME, RefusedError

BURST_SECONDS = 1.0
"""For so long, the pods of one owner share what was read for the first of them."""


class _Reading(NamedTuple):
    training_job: Object
    job: Object | None
    time: float


class Webhook:
    """It does not use the operator's cache: a stalled watch could name a replaced job's run."""

    def __init__(self, api: Api, defaults: SidecarDefaults) -> None:
        self._api, self._defaults = api, defaults
        self._bursts: OrderedDict[tuple[str, str, str], _Reading] = OrderedDict()

    async def serve(self, server: kopf.WebhookServer) -> None:
        async with server:
            async for _ in server(self._review):
                pass

    async def _review(self, request: Any, **_: Any) -> Any:
        """An unexpected error becomes HTTP 500, on which the API server refuses the pod."""
        response = {"uid": request["request"]["uid"], "allowed": True}
        try:
            with metrics.WEBHOOK_SECONDS.time():
                pod = await self._admit(request["request"]["object"])
        except RefusedError as error:
            response |= {"allowed": False, "status": {"code": 403, "message": str(error)}}
        else:
            response |= _patch_to(pod) if pod else {}
        return {
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        }

    async def _admit(self, pod: Object) -> Object | None:
        """The pod with the sidecar, unless it is to stay as it is."""
        name = pod["metadata"].get("labels", {}).get(names.ATTACH_LABEL)
        if name is None or is_injected(pod):
            return None
        namespace, owner = pod["metadata"]["namespace"], controller(pod)
        try:
            read = await (self._share if owner else self._read)(namespace, name, owner or {})
            return attach(pod, read.training_job, read.job, self._defaults)
        except (RefusedError, ApiError) as error:
            raise RefusedError(f"cannot attach the pod to TrainingJob {name!r}: {error}") from None

    async def _share(self, namespace: str, name: str, owner: Object) -> _Reading:
        bursts, key = self._bursts, (namespace, name, owner["uid"])
        while bursts and _is_old(next(iter(bursts.values()))):
            bursts.popitem(last=False)
        if key not in bursts or _is_old(bursts[key]):
            bursts[key] = await self._read(namespace, name, owner)
        return bursts[key]

    async def _read(self, namespace: str, name: str, owner: Object) -> _Reading:
        began = time.monotonic()
        is_job = (owner.get("apiVersion"), owner.get("kind")) == ("batch/v1", "Job")

        async def both(*, cached: bool) -> tuple[Object | None, Object | None]:
            return await asyncio.gather(
                self._get(TRAINING_JOBS, namespace, name, cached),
                self._get(JOBS, namespace, owner["name"] if is_job else "", cached),
            )

        # A controller made its pod from the API server's cache, so that is new enough for us too.
        training_job, job = await both(cached=bool(owner))
        owner_is_missing = is_job and not (job and job["metadata"]["uid"] == owner["uid"])
        if owner and (training_job is None or owner_is_missing):
            training_job, job = await both(cached=False)
        if training_job is None:
            raise RefusedError(f"there is none of that name in namespace {namespace}; create it")
        return _Reading(training_job, job, began)

    async def _get(self, kind: Kind, namespace: str, name: str, cached: bool) -> Object | None:
        """The name is a user's, and goes into a URL."""
        if not re.fullmatch(OBJECT_NAME, name):
            return None
        return await self._api.get(kind, namespace, name, cached=cached)


def _is_old(reading: _Reading) -> bool:
    return time.monotonic() - reading.time > BURST_SECONDS


def _patch_to(pod: Object) -> Object:
    steps = [
        {"op": "replace", "path": f"/{key}", "value": pod[key]} for key in ("metadata", "spec")
    ]
    return {
        "patchType": "JSONPatch",
        "patch": base64.b64encode(json.dumps(steps).encode()).decode(),
    }
