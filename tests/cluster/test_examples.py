"""The walk-through in docs/getting-started.md, and the manifests in examples/."""

import json
import re

import pytest
import yaml

from tests.cluster.harness import images
from tests.cluster.harness.shell import ROOT, run

EXAMPLES = ROOT / "examples"
INDEX = "batch.kubernetes.io/job-completion-index"
JOBSET = {"jobset.sigs.k8s.io/jobset-uid": "uid", "jobset.sigs.k8s.io/replicatedjob-replicas": "1"}
# What Kubeflow's torch plugin adds for `numNodes: 4`.
KUBEFLOW = [
    {"name": "PET_NNODES", "value": "4"},
    {
        "name": "PET_NODE_RANK",
        "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}},
    },
]


def commands_under(heading):
    page = (ROOT / "docs" / "getting-started.md").read_text()
    return re.search(rf"## {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]


def example(ns, name):
    """The file's objects, storing into this test's bucket."""
    text = (EXAMPLES / name).read_text().replace("s3://training/", ns.url(""))
    return list(yaml.safe_load_all(text.replace("http://minio:9000", ns.cluster.endpoint)))


def labelled_templates(value):
    if isinstance(value, dict):
        if "piton.dev/attach" in value.get("metadata", {}).get("labels", {}):
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from labelled_templates(each)


@pytest.mark.slow
def test_getting_started_kills_and_resumes_the_example(ns):
    script = f'kubectl() {{ command kubectl --namespace {ns.name} "$@"; }}\n'
    script += "".join(map(commands_under, ["Give it a bucket", "Train, kill and resume"]))

    output = run("timeout", "800", "bash", "-e", "-c", script)

    assert "starting from /checkpoints/checkpoint-" in output
    assert ns.status("gpt")["restarts"] == 1


@pytest.mark.usefixtures("webhook")
@pytest.mark.parametrize(
    ("name", "annotations", "variables", "place"),
    [
        ("jobset", JOBSET | {INDEX: "2"}, [], (2, 4)),
        ("trainjob", JOBSET | {INDEX: "2"}, KUBEFLOW, (2, 4)),
        ("rayjob", {}, [], (0, 1)),
    ],
)
def test_pod_of_a_controller_that_is_not_installed_gets_its_sidecar(
    ns, name, annotations, variables, place
):
    ours, *theirs = example(ns, f"attach/{name}.yaml")
    [pod] = labelled_templates(theirs)
    owner = {key: theirs[-1][key] for key in ("apiVersion", "kind")}
    owner |= {"name": "owner", "uid": "uid", "controller": True}
    pod |= {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"] |= {"name": "pod", "annotations": annotations, "ownerReferences": [owner]}
    pod["spec"]["containers"][0].setdefault("env", []).extend(variables)
    ns.apply(ours)

    admitted = ns.kubectl("create", "--dry-run=server", "-o=json", "-f-", stdin=json.dumps(pod))

    [sidecar] = json.loads(admitted)["spec"]["initContainers"]
    given = {item["name"]: item.get("value") for item in sidecar["env"]}
    assert (int(given["PITON_NODE_RANK"]), json.loads(given["PITON_JOB"]).get("nodes", 1)) == place


@pytest.mark.slow
@pytest.mark.usefixtures("webhook")
def test_attached_job_trains_on_two_nodes_and_the_deployment_serves_its_weights(ns):
    training, serving = example(ns, "attach/job.yaml"), example(ns, "attach/deployment.yaml")
    trainer, server = [pod["spec"] for pod in labelled_templates([training, serving])]
    trainer["containers"][0] |= {"image": ns.cluster.trainer_image, "workingDir": "/app"}
    trainer["containers"][0]["command"][-1] += " --steps=4 --save-steps=2"
    watch = 'while sleep 1; do ls "$1/"; done'
    server["containers"][0] |= {"image": ns.cluster.image, "command": ["sh", "-c", watch]}

    ns.apply(*training, *serving)

    ns.wait_for_phase("gpt", "Succeeded")
    assert ns.find("gpt/checkpoints/", "checkpoint-4/rng_state_1.pth")
    for pod in ns.pods("gpt-server"):
        ns.wait(lambda pod=pod: "model.safetensors" in ns.logs(pod, "server"))
    assert len(ns.pods("gpt-server")) == 2


@pytest.mark.slow
def test_rollouts_image_builds_and_its_two_jobs_succeed(ns):
    images.rollouts(ns.cluster.backend)

    ns.apply(*example(ns, "rollouts/trainer.yaml"), *example(ns, "rollouts/workers.yaml"))

    ns.wait_for_phase("cartpole", "Succeeded")
    ns.wait_for_phase("cartpole-workers", "Succeeded")
    assert "reward 200" in ns.logs(*ns.pods("cartpole"))
