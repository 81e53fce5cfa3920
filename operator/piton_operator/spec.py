"""The spec of a TrainingJob: a `piton.config.Job`, and how to run it on Kubernetes."""

import hashlib
import json
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, ValidationError, WithJsonSchema, model_validator

from piton.config import Job, Settings, Storage, explain
from piton_operator.names import Object

OBJECT_NAME = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"

Quantity = Annotated[str | int, WithJsonSchema({"x-kubernetes-int-or-string": True})]


class RefusedError(Exception):
    """A TrainingJob or a pod cannot run as it is written."""

    def __init__(self, message: str, reason: str = "InvalidSpec") -> None:
        super().__init__(message)
        self.reason = reason


class SecretRef(Settings):
    """A Secret in the TrainingJob's namespace."""

    name: str = Field(max_length=253, pattern=OBJECT_NAME)
    """The Secret's name."""


class CaSecretRef(SecretRef):
    """One key of a Secret in the TrainingJob's namespace."""

    key: str = Field("ca.crt", max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")
    """The key that holds the PEM certificates."""


class ClusterStorage(Storage):
    """The bucket and prefix that hold the run."""

    credentials_secret_ref: SecretRef | None = None
    """A Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and optionally
    AWS_SESSION_TOKEN. Only the sidecar mounts it. Omit it for workload identity."""

    ca_secret_ref: CaSecretRef | None = None
    """The certificate authority of an endpoint that the system's authorities do not vouch for."""


class Resources(Settings):
    """Compute resources, as for any container."""

    requests: dict[str, Quantity] = Field({})
    """What the scheduler reserves, such as cpu: 500m."""

    limits: dict[str, Quantity] = Field({})
    """What the container may use, such as memory: 1Gi."""


class Sidecar(Settings):
    """Overrides for the sidecar's container."""

    image: str | None = Field(None, min_length=1, max_length=512)
    """The sidecar's image. By default, the operator's own."""

    resources: Resources | None = None
    """Replaces the operator's default resources for the sidecar."""

    port: int = Field(8471, ge=1024, le=65535)
    """The port for the sidecar's status and metrics."""


class Attach(Settings):
    """Serve pods that another controller creates."""


class LiveSpec(Settings):
    """The part of the spec that takes effect at once. The rest is frozen into each attempt."""

    model_config = ConfigDict(extra="ignore")

    attach: Attach | None = None
    """Instead of a template: add the sidecar to pods labelled piton.dev/attach=<this name>."""

    max_restarts: int = Field(3, ge=0, le=10_000)
    """How many failures are retried since the last stored checkpoint. Disruptions do not count.
    For followers: how many failures are retried for each one."""

    suspend: bool = False
    """Stop the pods, after they have stored what they can. Setting it back resumes the run."""

    ttl_seconds_after_finished: int | None = Field(None, ge=0, lt=2**31)
    """Delete the TrainingJob this long after it succeeded or failed. The bucket is untouched."""


class Spec(LiveSpec, Job):
    """What to run, what to store, and where."""

    model_config = ConfigDict(extra="forbid")

    storage: ClusterStorage
    """The bucket and prefix that hold the run."""

    template: dict[str, Any] | None = None
    """The trainer's pod template, as in a Job. Edits apply to the next attempt."""

    container: str | None = Field(None, min_length=1, max_length=63)
    """Which container is the trainer. Needed only when the pod has several."""

    sidecar: Sidecar = Field(default_factory=Sidecar)
    """Overrides for the sidecar's container."""

    @model_validator(mode="after")
    def _has_pods(self) -> Self:
        if (self.template is None) == (self.attach is None):
            raise ValueError("set exactly one of template and attach")
        return self

    def paths(self) -> dict[str, str]:
        """Every directory that the trainer and the sidecar share, by its field."""
        watched = {f"{name}.path": path for name, path in self.watched_paths().items()}
        return watched | {f"inputs[{i}].path": item.path for i, item in enumerate(self.inputs)}

    def for_sidecar(self, nodes: int) -> str:
        """The `Job` as JSON. Defaults are left out, so an older sidecar meets no new field."""
        fields: dict[str, Any] = dict.fromkeys(Job.model_fields, True)
        fields["storage"] = set(Storage.model_fields)
        job = self.model_copy(update={"nodes": nodes})
        return job.model_dump_json(include=fields, exclude_defaults=True)


def read_spec(training_job: Object) -> Spec:
    try:
        return Spec.model_validate(training_job["spec"])
    except ValidationError as error:
        raise RefusedError(f"spec: {explain(error)}") from None


def frozen_hash(training_job: Object) -> str:
    """Changes when an edit needs a new attempt to take effect."""
    live = {field.alias for field in LiveSpec.model_fields.values()}
    frozen = {key: value for key, value in training_job["spec"].items() if key not in live}
    return hashlib.sha256(json.dumps(frozen, sort_keys=True).encode()).hexdigest()[:16]
