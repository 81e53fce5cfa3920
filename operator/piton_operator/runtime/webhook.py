"""Admission of pods labelled piton.dev/attach."""

import re

from piton_operator import names
from piton_operator.builders.attach import attach, controller
from piton_operator.builders.containers import SidecarDefaults
from piton_operator.builders.inject import is_injected
from piton_operator.names import Object
from piton_operator.runtime.api import JOBS, TRAINING_JOBS, Api, ApiError
from piton_operator.runtime.cache import Cache, Key
from piton_operator.spec import OBJECT_NAME, RefusedError


async def admit(pod: Object, api: Api, cache: Cache, defaults: SidecarDefaults) -> Object:
    """The pod as it should be created."""
    name = pod["metadata"].get("labels", {}).get(names.ATTACH_LABEL)
    if name is None or is_injected(pod):
        return pod
    namespace = pod["metadata"]["namespace"]
    try:
        training_job = cache.training_job(Key(namespace, name))
        if training_job is None and re.fullmatch(OBJECT_NAME, name):
            training_job = await api.get(TRAINING_JOBS, namespace, name)
        if training_job is None:
            raise RefusedError(f"there is none of that name in namespace {namespace}; create it")
        return attach(pod, training_job, await _owning_job(pod, api), defaults)
    except (RefusedError, ApiError) as error:
        raise RefusedError(f"cannot attach the pod to TrainingJob {name!r}: {error}") from None


async def _owning_job(pod: Object, api: Api) -> Object | None:
    owner = controller(pod)
    if not owner or (owner["apiVersion"], owner["kind"]) != ("batch/v1", "Job"):
        return None
    if not re.fullmatch(OBJECT_NAME, owner["name"]):
        return None
    return await api.get(JOBS, pod["metadata"]["namespace"], owner["name"])
