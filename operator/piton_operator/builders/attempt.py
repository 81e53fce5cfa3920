"""The Job and the Service of one attempt."""

import re
from typing import Any

from piton_operator import names
from piton_operator.builders.containers import SidecarDefaults
from piton_operator.builders.identity import trainer_user
from piton_operator.builders.inject import (
    GRACE_SECONDS,
    NodePlacement,
    add_variables,
    find_trainer,
    inject,
    is_injected,
)
from piton_operator.builders.template import check_template
from piton_operator.names import Object
from piton_operator.spec import RefusedError, Spec, frozen_hash, read_spec

MASTER_PORT = 29500
TERMINATED = 143
"""How piton-finish exits when its pod is deleted."""
UNCOPIED = re.compile(
    r"([^/]+\.)?(piton\.dev|kubectl\.kubernetes\.io|applyset\.kubernetes\.io|argoproj\.io"
    r"|fluxcd\.io|helm\.sh)/"
)
"""Labels and annotations by which a tool would take the Job or its pods for objects it applied."""
INDEX = {
    "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{names.INDEX_ANNOTATION}']"}}
}


def build_job(
    training_job: Object, number: int, defaults: SidecarDefaults, admitted: Object | None = None
) -> Object:
    """`admitted` is what the cluster made of `pod_without_user`."""
    spec = read_spec(training_job, defaults.storage)
    name = names.job_name(training_job, number)
    template = _template(training_job, spec, number)
    if admitted:
        _take_assigned_user(find_trainer(template, spec), admitted)
    placement = NodePlacement(spec.nodes, rank=INDEX, attempt={"value": name}, number=number)
    template = inject(template, training_job, spec, placement, defaults)
    labels = _labels(training_job) | {names.ATTEMPT_LABEL: str(number)}
    template["metadata"]["labels"] |= labels
    annotations = {names.SPEC_ANNOTATION: frozen_hash(training_job)}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            **_metadata(training_job, name),
            "labels": _copied(training_job, "labels") | labels,
            "annotations": _copied(training_job, "annotations") | annotations,
        },
        "spec": {
            "completionMode": "Indexed",
            "completions": spec.nodes,
            "parallelism": spec.nodes,
            "podReplacementPolicy": "Failed",
            **_retries(spec),
            "template": template,
        },
    }


def build_service(training_job: Object) -> Object:
    """Gives each pod a DNS name, before it is ready."""
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {
            **_metadata(training_job, names.service_name(training_job)),
            "labels": _labels(training_job),
        },
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {names.UID_LABEL: training_job["metadata"]["uid"]},
        },
    }


def trial_pod(job: Object) -> Object:
    """A pod like the Job's, for a dry run: quotas and Pod Security judge pods, not Jobs."""
    return _pod(job["spec"]["template"], job["metadata"]["name"], job["metadata"]["namespace"])


def pod_without_user(training_job: Object, number: int) -> Object | None:
    """The trainer's pod with no sidecar, if its template leaves the user to the cluster."""
    spec = read_spec(training_job)
    template = _template(training_job, spec, number)
    if "runAsUser" in trainer_user(template["spec"], find_trainer(template, spec)):
        return None
    name, namespace = names.job_name(training_job, number), training_job["metadata"]["namespace"]
    return _pod(template, name, namespace)


def _pod(template: Object, job_name: str, namespace: str) -> Object:
    metadata = template["metadata"] | {"name": f"{job_name}-0", "namespace": namespace}
    return {**template, "apiVersion": "v1", "kind": "Pod", "metadata": metadata}


def _take_assigned_user(trainer: Object, admitted: Object) -> None:
    by_name = {container["name"]: container for container in admitted["spec"]["containers"]}
    if "runAsUser" in (user := trainer_user(admitted["spec"], by_name[trainer["name"]])):
        trainer["securityContext"] = trainer.get("securityContext", {}) | user


def _copied(training_job: Object, field: str) -> dict[str, str]:
    """The TrainingJob's labels or annotations, which queues and cost reports go by."""
    given = training_job["metadata"].get(field, {})
    return {key: value for key, value in given.items() if not UNCOPIED.match(key)}


def _labels(training_job: Object) -> dict[str, str]:
    metadata = training_job["metadata"]
    return {names.JOB_LABEL: names.label_value(metadata["name"]), names.UID_LABEL: metadata["uid"]}


def _metadata(training_job: Object, name: str) -> Object:
    metadata = training_job["metadata"]
    owner = {
        "apiVersion": f"{names.GROUP}/{names.VERSION}",
        "kind": names.KIND,
        "name": metadata["name"],
        "uid": metadata["uid"],
        "controller": True,
    }
    return {"name": name, "namespace": metadata["namespace"], "ownerReferences": [owner]}


def _without_nulls(value: Any) -> Any:
    """`env:` with nothing after it is null, which Kubernetes reads as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _template(training_job: Object, spec: Spec, number: int) -> Object:
    template: Object = _without_nulls(spec.template)
    check_template(template)
    if names.ATTACH_LABEL in template.get("metadata", {}).get("labels", {}):
        raise RefusedError(f"spec.template has the label {names.ATTACH_LABEL}; remove it")
    if is_injected(template):
        raise RefusedError("spec.template already has Piton's containers; remove them")
    pod_spec = template["spec"]
    if pod_spec.setdefault("restartPolicy", "Never") != "Never":
        raise RefusedError(
            "spec.template.spec.restartPolicy must be Never or absent, because a trainer that"
            " restarts in place gets no restore; use spec.maxRestarts instead"
        )
    pod_spec.setdefault("terminationGracePeriodSeconds", GRACE_SECONDS)
    if "serviceAccountName" not in pod_spec:
        pod_spec.setdefault("automountServiceAccountToken", False)
    metadata = template.setdefault("metadata", {})
    for field in ("labels", "annotations"):
        metadata[field] = _copied(training_job, field) | metadata.get(field, {})
    # This comes before injection, since a sub-path may need these variables.
    if spec.role == "Trainer":
        job, service = names.job_name(training_job, number), names.service_name(training_job)
        _add_rendezvous(template, spec, job, service)
    return template


def _retries(spec: Spec) -> Object:
    if spec.role == "Trainer":
        return {"backoffLimit": 0}
    deleted = {"containerName": names.FINISH, "operator": "In", "values": [TERMINATED]}
    disrupted = [{"type": "DisruptionTarget", "status": "True"}]
    return {
        "backoffLimitPerIndex": spec.max_restarts,
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": disrupted},
                {"action": "Ignore", "onExitCodes": deleted},
            ]
        },
    }


def _add_rendezvous(template: Object, spec: Spec, job: str, service: str) -> None:
    """What a bare `torchrun train.py` reads."""
    pod_spec, trainer = template["spec"], find_trainer(template, spec)
    values = {"PET_NNODES": spec.nodes}
    gpus = trainer.get("resources", {}).get("limits", {}).get("nvidia.com/gpu")
    if gpus and gpus != "0":
        values["PET_NPROC_PER_NODE"] = gpus
    # torchrun would kill its workers 30 s after SIGTERM, in the middle of a last save.
    values["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = pod_spec["terminationGracePeriodSeconds"]
    variables: list[Object] = [
        {"name": name, "value": str(value)} for name, value in values.items()
    ]
    variables.append({"name": "PET_NODE_RANK", **INDEX})
    if spec.nodes > 1:
        if {"hostname", "subdomain"} & pod_spec.keys():
            raise RefusedError(
                "spec.template.spec sets hostname or subdomain, by which the nodes find each"
                " other; remove it"
            )
        pod_spec["subdomain"] = service
        if pod_spec.get("hostNetwork"):
            pod_spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
        variables.append({"name": "PET_MASTER_ADDR", "value": f"{job}-0.{service}"})
        variables.append({"name": "PET_MASTER_PORT", "value": str(MASTER_PORT)})
    add_variables(trainer, variables)
