"""TrainingJobs and pods to start from."""

import json
import re

from piton_operator.builders.containers import SidecarDefaults

DEFAULTS = SidecarDefaults("piton:test")
UID = "a1b2c3d4-0000-4000-8000-000000000000"


def template(container=None, **pod):
    trainer = {"name": "trainer", "image": "trainer:1", **(container or {})}
    return {"spec": {"containers": [trainer], **pod}}


def manifest(name="gpt", **spec):
    """As a user writes it. None drops a field."""
    defaults = {
        "storage": {"url": "s3://training/gpt", "endpoint": "http://127.0.0.1:9"},
        "checkpoints": {"path": "/checkpoints"},
        "template": None if "attach" in spec else template(),
    }
    return {
        "apiVersion": "piton.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": {key: value for key, value in (defaults | spec).items() if value is not None},
    }


def training_job(name="gpt", **spec):
    """As the API server gives it back."""
    body = manifest(name, **spec)
    body["metadata"] |= {"namespace": "team", "uid": UID, "generation": 1}
    return body


def container(pod, name):
    spec = pod["spec"]
    return next(c for c in spec.get("initContainers", []) + spec["containers"] if c["name"] == name)


def environment(pod, name, rank=0):
    """A container's variables, expanded by the kubelet's rules."""
    fields = {"metadata.name": "pod-name", "metadata.uid": "pod-uid"}
    values = {}

    def expand(match):
        return "$" if match[0] == "$$" else values.get(match[1], match[0])

    for item in container(pod, name)["env"]:
        if "valueFrom" in item:
            values[item["name"]] = fields.get(item["valueFrom"]["fieldRef"]["fieldPath"], str(rank))
        else:
            values[item["name"]] = re.sub(r"\$\$|\$\(([^)]*)\)", expand, item["value"])
    return values


def pod_settings(pod, rank=0):
    return json.loads(environment(pod, "piton", rank)["PITON_POD"])
