"""Admission of pods labelled piton.dev/attach.

kopf serves it and rereads its certificate. Its handlers are not used: they spend as long on
deriving a minimal patch as all the rest takes.
"""

import asyncio
import base64
import json
import re
from typing import Any

import kopf

from piton_operator import names
from piton_operator.builders.attach import attach, controller
from piton_operator.builders.containers import SidecarDefaults
from piton_operator.builders.inject import is_injected
from piton_operator.names import Object
from piton_operator.runtime import metrics
from piton_operator.runtime.api import JOBS, TRAINING_JOBS, Api, ApiError, Kind
from piton_operator.spec import OBJECT_NAME, RefusedError


class Webhook:
    """It reads no cache: a TrainingJob that was replaced just now may name another run."""

    def __init__(self, api: Api, defaults: SidecarDefaults) -> None:
        self._api, self._defaults = api, defaults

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
        namespace = pod["metadata"]["namespace"]
        try:
            training_job, job = await asyncio.gather(
                self._get(TRAINING_JOBS, namespace, name), self._owning_job(pod)
            )
            if training_job is None:
                raise RefusedError(
                    f"there is none of that name in namespace {namespace}; create it"
                )
            return attach(pod, training_job, job, self._defaults)
        except (RefusedError, ApiError) as error:
            raise RefusedError(f"cannot attach the pod to TrainingJob {name!r}: {error}") from None

    async def _owning_job(self, pod: Object) -> Object | None:
        owner = controller(pod)
        if not owner or (owner["apiVersion"], owner["kind"]) != ("batch/v1", "Job"):
            return None
        return await self._get(JOBS, pod["metadata"]["namespace"], owner["name"])

    async def _get(self, kind: Kind, namespace: str, name: str) -> Object | None:
        """The name is a user's, and goes into a URL."""
        if not re.fullmatch(OBJECT_NAME, name):
            return None
        return await self._api.get(kind, namespace, name)


def _patch_to(pod: Object) -> Object:
    steps = [
        {"op": "replace", "path": f"/{key}", "value": pod[key]} for key in ("metadata", "spec")
    ]
    return {
        "patchType": "JSONPatch",
        "patch": base64.b64encode(json.dumps(steps).encode()).decode(),
    }
