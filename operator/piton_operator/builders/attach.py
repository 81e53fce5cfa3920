"""Injection into the pods of other controllers, where rank and count must be worked out."""

import copy
import re

from piton_operator import names
from piton_operator.builders.containers import SidecarDefaults
from piton_operator.builders.inject import GRACE_SECONDS, NodePlacement, find_trainer, inject
from piton_operator.names import Object
from piton_operator.spec import RefusedError, Spec, read_spec

KUBERNETES_GRACE_SECONDS = 30
MAX_NODES = 4096
JOBSET = "jobset.sigs.k8s.io"
POD_UID = {"valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}
SAY_WHICH = f"set the annotations {names.RANK_ANNOTATION} and {names.NODES_ANNOTATION}"


def controller(pod: Object) -> Object | None:
    owners = pod["metadata"].get("ownerReferences", [])
    return next((owner for owner in owners if owner.get("controller")), None)


def attach(
    pod: Object, training_job: Object, job: Object | None, defaults: SidecarDefaults
) -> Object:
    """The pod with the sidecar. `job` is the batch Job that owns it, if one does."""
    spec = read_spec(training_job)
    if spec.attach is None:
        raise RefusedError("it has a template and runs its own pods; use one with `attach: {}`")
    pod = copy.deepcopy(pod)
    annotations = pod["metadata"].setdefault("annotations", {})
    rank, nodes = _place(pod, spec, job)
    _fit_restart_policy(pod, spec, nodes)
    # Defaults are applied before admission, so a chosen 30 cannot be told from none.
    if pod["spec"].get("terminationGracePeriodSeconds") in (None, KUBERNETES_GRACE_SECONDS):
        pod["spec"]["terminationGracePeriodSeconds"] = GRACE_SECONDS
    together = nodes > 1 and spec.role == "Trainer"
    attempt = {"value": _attempt(pod)} if together else POD_UID
    annotations[names.RANK_ANNOTATION] = str(rank)
    return inject(
        pod, training_job, spec, NodePlacement(nodes, {"value": str(rank)}, attempt), defaults
    )


def _place(pod: Object, spec: Spec, job: Object | None) -> tuple[int, int]:
    """The pod's rank, and the number of nodes."""
    annotations, trainer = pod["metadata"]["annotations"], find_trainer(pod, spec)
    rank = _declared(pod, trainer, names.RANK_ANNOTATION, "PET_NODE_RANK")
    nodes = _declared(pod, trainer, names.NODES_ANNOTATION, "PET_NNODES")
    index = annotations.get(names.INDEX_ANNOTATION)
    if spec.role == "Follower":
        rank = _number(index or "0", names.INDEX_ANNOTATION) if rank is None else rank
        return rank, max(nodes or spec.nodes, rank + 1)
    if nodes is None:
        nodes = spec.nodes if "nodes" in spec.model_fields_set else _nodes_of(job)
    if rank is None:
        if annotations.get(f"{JOBSET}/replicatedjob-replicas", "1") != "1":
            raise RefusedError(
                "its rank is ambiguous: each of the JobSet's Jobs counts from 0;"
                f" use replicas: 1, or {SAY_WHICH}"
            )
        if index is None and nodes > 1:
            raise RefusedError(
                f"its rank among {nodes} nodes is ambiguous; use an Indexed Job, or {SAY_WHICH}"
            )
        rank = _number(index or "0", names.INDEX_ANNOTATION)
    if not rank < nodes <= MAX_NODES:
        raise RefusedError(f"rank {rank} does not fit {nodes} node(s); {SAY_WHICH}")
    return rank, nodes


def _nodes_of(job: Object | None) -> int:
    if job is None:
        return 1
    parallelism = job["spec"].get("parallelism", 1)
    completions: int = job["spec"].get("completions", parallelism)
    if parallelism < completions:
        raise RefusedError(
            f"its Job runs {parallelism} of {completions} pods at a time, but the nodes of one"
            " run start together; set parallelism to completions"
        )
    return completions


def _declared(pod: Object, trainer: Object, annotation: str, variable: str) -> int | None:
    if annotation in pod["metadata"]["annotations"]:
        return _number(pod["metadata"]["annotations"][annotation], annotation)
    variables = {item["name"]: item for item in trainer.get("env", [])}
    if variable not in variables:
        return None
    item = variables[variable]
    if reference := re.fullmatch(r"\$\((.+)\)", item.get("value", "")):
        item = variables.get(reference[1], item)
    field_path = item.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
    if source := re.fullmatch(r"metadata\.(annotations|labels)\['(.+)'\]", field_path):
        return _number(pod["metadata"].get(source[1], {}).get(source[2], ""), variable)
    return _number(item.get("value", ""), variable)


def _number(text: str, source: str) -> int:
    """Also reads torchrun's MIN:MAX, where the two are equal."""
    match = re.fullmatch(r"([0-9]{1,4})(:\1)?", text.strip())
    if match is None or int(match[1]) > MAX_NODES:
        raise RefusedError(f"{source} is not a fixed number up to {MAX_NODES}; {SAY_WHICH}")
    return int(match[1])


def _attempt(pod: Object) -> str:
    annotations = pod["metadata"]["annotations"]
    if chosen := annotations.get(names.ATTEMPT_ANNOTATION):
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,63}", chosen):
            raise RefusedError(f"{names.ATTEMPT_ANNOTATION} must be 1 to 63 of A-Z a-z 0-9 . _ -")
        return str(chosen)
    if jobset := annotations.get(f"{JOBSET}/jobset-uid"):
        return f"{jobset}-{annotations.get(f'{JOBSET}/restart-attempt', '0')}"
    if owner := controller(pod):
        return str(owner["uid"])
    raise RefusedError(
        "it has no controller to tell which pods start together;"
        f" give them one value in the annotation {names.ATTEMPT_ANNOTATION}"
    )


def _fit_restart_policy(pod: Object, spec: Spec, nodes: int) -> None:
    """A trainer that restarts in place would meet its own torn save."""
    if pod["spec"].setdefault("restartPolicy", "Always") != "Always":
        pod["spec"]["restartPolicy"] = "Never"
    elif spec.role == "Trainer" and spec.checkpoints:
        if nodes > 1 or controller(pod) is None:
            raise RefusedError(
                "with restartPolicy Always, its trainer would restart without a restore; set Never"
            )
        pod["metadata"]["annotations"][names.REPLACE_ANNOTATION] = "true"
