"""The two containers that Piton adds to a pod."""

from dataclasses import dataclass, field, replace
from typing import Literal

from piton_operator.builders.volumes import OWN_ROOT, OWN_VOLUME, ROOT
from piton_operator.names import FINISH, SIDECAR, Object
from piton_operator.spec import RefusedError, Spec
from piton_sidecar.contract import CREDENTIALS_VARIABLE, DISRUPTED_FILE, EXIT_ANNOTATION

CONTROL_DIR = ROOT / "control"
EXIT_FILE = ROOT / "pod" / "exit-code"
CREDENTIALS_DIR = ROOT / "credentials"
CA_FILE = ROOT / "ca" / "ca.crt"

CONTROL_MOUNT = {"name": "piton-control", "mountPath": str(CONTROL_DIR)}
DEFAULT_RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}}


@dataclass(frozen=True)
class SidecarDefaults:
    """What the operator's installation decides about sidecars."""

    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()
    resources: Object = field(default_factory=lambda: DEFAULT_RESOURCES)
    log_format: Literal["plain", "json"] = "plain"

    def without_memory_limit(self) -> "SidecarDefaults":
        """What the sidecar restores into a memory-backed volume is charged to it."""
        limits = {k: v for k, v in self.resources.get("limits", {}).items() if k != "memory"}
        return replace(self, resources=self.resources | {"limits": limits})


def literal(text: str) -> str:
    """Keep the kubelet from expanding $(NAME) in a variable's value."""
    return text.replace("$", "$$")


def from_field(name: str, field_path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field_path}}}


def trainer_identity(pod_spec: Object, trainer: Object) -> Object:
    """The trainer's effective user and group, as far as the pod declares them."""
    context = pod_spec.get("securityContext", {}) | trainer.get("securityContext", {})
    if context.get("runAsNonRoot") and "runAsUser" not in context:
        raise RefusedError(
            f"container {trainer['name']} has runAsNonRoot but no securityContext.runAsUser;"
            " set it to the image's user, since the sidecar must run as that user to read its files"
        )
    keys = ("runAsUser", "runAsGroup", "seLinuxOptions")
    return {key: context[key] for key in keys if key in context}


def _security(identity: Object) -> Object:
    return {
        "runAsUser": 0,
        **identity,
        "runAsNonRoot": bool(identity.get("runAsUser")),
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def _resources(spec: Spec, defaults: SidecarDefaults) -> Object:
    chosen = spec.sidecar.resources
    resources = chosen.model_dump(exclude_defaults=True) if chosen else defaults.resources
    if "ephemeral-storage" in resources.get("limits", {}):
        raise RefusedError(
            "an ephemeral-storage limit in spec.sidecar.resources would cap the whole pod,"
            " checkpoints included; remove it"
        )
    return resources


def volumes(spec: Spec) -> list[Object]:
    exit_code = {"fieldPath": f"metadata.annotations['{EXIT_ANNOTATION}']"}
    result: list[Object] = [
        {"name": OWN_VOLUME, "emptyDir": {}},
        {"name": "piton-control", "emptyDir": {}},
        {
            "name": "piton-pod",
            "downwardAPI": {"items": [{"path": EXIT_FILE.name, "fieldRef": exit_code}]},
        },
    ]
    if credentials := spec.storage.credentials_secret_ref:
        result.append({"name": "piton-credentials", "secret": {"secretName": credentials.name}})
    if ca := spec.storage.ca_secret_ref:
        items = [{"key": ca.key, "path": CA_FILE.name}]
        result.append({"name": "piton-ca", "secret": {"secretName": ca.name, "items": items}})
    return result


def sidecar(
    spec: Spec, defaults: SidecarDefaults, identity: Object, env: list[Object], mounts: list[Object]
) -> Object:
    env = [*env, {"name": "TMPDIR", "value": str(OWN_ROOT)}]
    read_only = {"piton-pod": EXIT_FILE.parent}
    if spec.storage.credentials_secret_ref:
        env.append({"name": CREDENTIALS_VARIABLE, "value": str(CREDENTIALS_DIR)})
        read_only["piton-credentials"] = CREDENTIALS_DIR
    if spec.storage.ca_secret_ref:
        env.append({"name": "AWS_CA_BUNDLE", "value": str(CA_FILE)})
        read_only["piton-ca"] = CA_FILE.parent
    security = _security(identity)
    if not security["runAsUser"]:
        # The trainer's files may belong to anyone, and only their owner can ask whether they are
        # open for writing. All four are within the baseline level.
        security["capabilities"]["add"] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "SETUID"]
    return {
        "name": SIDECAR,
        "image": spec.sidecar.image or defaults.image,
        "imagePullPolicy": defaults.pull_policy,
        "command": ["python", "-m", "piton_sidecar.pod"],
        "restartPolicy": "Always",
        "env": env,
        "ports": [{"name": SIDECAR, "containerPort": spec.sidecar.port}],
        # Holds the trainer back for as long as the lock and the restore take.
        "startupProbe": {
            "httpGet": {"path": "/ready", "port": spec.sidecar.port},
            "periodSeconds": 1,
            "timeoutSeconds": 5,
            "failureThreshold": 2**31 - 1,
        },
        "lifecycle": {
            "preStop": {"exec": {"command": ["touch", str(CONTROL_DIR / DISRUPTED_FILE)]}}
        },
        "resources": _resources(spec, defaults),
        "securityContext": security,
        "volumeMounts": [
            *mounts,
            CONTROL_MOUNT,
            *({"name": n, "mountPath": str(p), "readOnly": True} for n, p in read_only.items()),
        ],
    }


def finish(spec: Spec, defaults: SidecarDefaults, identity: Object) -> Object:
    """Holds the pod open until all is stored, and gives it the sidecar's verdict."""
    requests, limits = {"cpu": "10m", "memory": "64Mi"}, {"memory": "64Mi"}
    # A CPU limit on the sidecar means a quota that demands one, or a wish for Guaranteed QoS.
    if "cpu" in _resources(spec, defaults).get("limits", {}):
        requests["cpu"] = limits["cpu"] = "100m"
    return {
        "name": FINISH,
        "image": spec.sidecar.image or defaults.image,
        "imagePullPolicy": defaults.pull_policy,
        "command": ["python", "-m", "piton_sidecar.finish", str(CONTROL_DIR)],
        "resources": {"requests": requests, "limits": limits},
        "securityContext": _security(identity),
        "volumeMounts": [CONTROL_MOUNT],
    }
