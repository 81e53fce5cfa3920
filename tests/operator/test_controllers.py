"""The pods of common controllers get the right ranks, or a refusal where they would deadlock."""

import json

import pytest

from piton_operator.builders.attach import attach
from piton_operator.spec import RefusedError
from tests.operator import controllers as make
from tests.operator.controllers import LABEL, labelled, replicated_job
from tests.operator.samples import (
    DEFAULTS,
    container,
    environment,
    pod_settings,
    template,
    training_job,
)

ALWAYS = labelled(restartPolicy="Always")
UNLABELLED = template(restartPolicy="Never")
AFTER_NODES = {"dependsOn": [{"name": "node", "status": "Ready"}]}


def task(name, replicas, pod_template=None, **fields):
    return {"name": name, "replicas": replicas, "template": pod_template or labelled(), **fields}


def admitted(owners, pods, **spec):
    job = training_job(attach={}, **spec)
    pods = [pod for pod in pods if LABEL.items() <= pod["metadata"]["labels"].items()]
    return [attach(pod, job, make.found_for(pod, owners), DEFAULTS) for pod in pods]


def place(pod):
    variables = environment(pod, "piton")
    return int(variables["PITON_NODE_RANK"]), json.loads(variables["PITON_JOB"]).get("nodes", 1)


GROUPS = {
    "PyTorchJob": (make.pytorch_job(labelled(restartPolicy="OnFailure"), 2), 3),
    "PyTorchJob with no master": (make.pytorch_job(labelled(), 3, master=False), 3),
    "Volcano": (make.volcano_job([task("ps", 2), task("worker", 2)]), 4),
    "Volcano's pytorch plugin": (
        make.volcano_job([task("master", 1), task("worker", 2)], pytorch_plugin=True),
        3,
    ),
    "Volcano's master alone": (
        make.volcano_job([task("master", 1), task("worker", 2, UNLABELLED)], pytorch_plugin=True),
        1,
    ),
    "LeaderWorkerSet": (make.leader_worker_set(ALWAYS, 3), 3),
    "LeaderWorkerSet's leader alone": (
        make.leader_worker_set(UNLABELLED, 3, leader=ALWAYS, startupPolicy="LeaderReady"),
        1,
    ),
    "StatefulSet": (make.stateful_set(ALWAYS, 2), 2),
    "StatefulSet that counts from 5": (make.stateful_set(ALWAYS, 2, first=5), 2),
    "StatefulSet of one": (make.stateful_set(ALWAYS, 1, management="OrderedReady"), 1),
    "JobSet of a leader and two slices": (
        make.job_set(
            replicated_job("download", UNLABELLED),
            replicated_job("leader", labelled()),
            replicated_job("slice", labelled(), 2, replicas=2),
        ),
        5,
    ),
    "Trainer's MPI launcher alone": (
        make.job_set(
            replicated_job("node", UNLABELLED, 3),
            replicated_job("launcher", labelled(), **AFTER_NODES),
        ),
        1,
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_labelled_pods_are_the_nodes_of_one_attempt(name):
    made, nodes = GROUPS[name]
    pods = admitted(*made)
    assert [place(pod) for pod in pods] == [(rank, nodes) for rank in range(nodes)]
    assert len({pod_settings(pod)["attempt"] for pod in pods}) == 1


def test_volcanos_rank_variable_wins_over_the_order_of_its_tasks():
    pods = admitted(*make.volcano_job([task("worker", 2), task("master", 1)], pytorch_plugin=True))
    assert [place(pod)[0] for pod in pods] == [1, 2, 0]


def test_restarted_volcano_job_is_another_attempt():
    pods = [admitted(*make.volcano_job([task("a", 2)], retries=n))[0] for n in (0, 1)]
    assert len({pod_settings(pod)["attempt"] for pod in pods}) == 2


@pytest.mark.parametrize("name", ["LeaderWorkerSet", "Volcano's pytorch plugin"])
def test_pod_tells_its_rank_even_if_its_owner_cannot_be_found(name):
    (_, pods), nodes = GROUPS[name]
    assert [place(pod) for pod in admitted([], pods)] == [(rank, nodes) for rank in range(nodes)]


def test_jobs_that_run_one_after_another_are_not_peers():
    after = {"dependsOn": [{"name": "train", "status": "Complete"}]}
    made = make.job_set(
        replicated_job("train", labelled(), 2), replicated_job("tune", labelled(), **after)
    )
    assert [place(pod) for pod in admitted(*made)] == [(0, 2), (1, 2), (0, 1)]


def test_world_size_that_counts_processes_does_not_count_nodes():
    variables = [{"name": "RANK", "value": "0"}, {"name": "WORLD_SIZE", "value": "8"}]
    pod_template = labelled(container={"env": variables})
    [bare] = admitted([], [pod_template])
    [deployed] = admitted(*make.deployment(pod_template, 1))
    [of_a_job] = admitted(*make.job_set(replicated_job("a", pod_template)))
    assert place(bare) == place(deployed) == place(of_a_job) == (0, 1)


@pytest.mark.parametrize(
    ("made", "remedy"),
    [
        (make.stateful_set(ALWAYS, 2, management="OrderedReady"), "podManagementPolicy: Parallel"),
        (make.leader_worker_set(ALWAYS, 2, startupPolicy="LeaderReady"), "when leader is ready"),
        (make.volcano_job([task("a", 1), task("b", 1, dependsOn={"name": ["a"]})]), "when a is"),
        (
            make.job_set(
                replicated_job("node", labelled()),
                replicated_job("launcher", labelled(), **AFTER_NODES),
            ),
            "label only the pod that starts the training",
        ),
        (
            make.job_set(
                *(replicated_job(name, labelled()) for name in "ab"),
                startupPolicy={"startupPolicyOrder": "InOrder"},
            ),
            "creates b only when a is ready",
        ),
    ],
)
def test_owner_that_waits_for_one_node_before_it_creates_the_next_is_refused(made, remedy):
    owners, pods = made
    for pod in pods:
        with pytest.raises(RefusedError, match=remedy):
            admitted(owners, [pod])
    assert len(admitted(owners, pods, role="Follower")) == len(pods)


def init_containers(pod):
    return [item["name"] for item in pod["spec"]["initContainers"]]


def test_sidecar_starts_before_an_init_container_that_waits_for_node_0():
    own = labelled(initContainers=[{"name": "prepare", "command": ["chown", "1", "/data"]}])
    master, worker = admitted(*make.pytorch_job(own, 1))
    assert init_containers(master) == ["prepare", "piton"]
    assert init_containers(worker) == ["prepare", "piton", "init-pytorch"]

    *_, worker = admitted(*GROUPS["Volcano's pytorch plugin"][0])
    assert init_containers(worker) == ["piton", "wait-for-master"]

    own["spec"]["initContainers"] += [{"name": "mine", "args": ["ping $LWS_LEADER_ADDRESS"]}]
    _, worker = admitted(*make.leader_worker_set(own, 2))
    assert init_containers(worker) == ["prepare", "piton", "mine"]


def test_annotation_places_the_sidecar_among_the_init_containers():
    pod = labelled(initContainers=[{"name": "a"}, {"name": "b"}])
    pod["metadata"]["annotations"] = {"piton.dev/start-before": "b"}
    assert init_containers(*admitted([], [pod])) == ["a", "piton", "b"]
    pod["metadata"]["annotations"] = {"piton.dev/start-before": "c"}
    with pytest.raises(RefusedError, match="one of: a, b"):
        admitted([], [pod])


def test_old_revision_of_a_deployment_gets_no_new_trainer():
    with pytest.raises(RefusedError, match="revision 10 is taking over"):
        admitted(*make.deployment(ALWAYS, 9, newest=10))
    assert admitted(*make.deployment(ALWAYS, 9, newest=10), role="Follower")
    assert admitted(*make.deployment(ALWAYS, 10, newest=9))


@pytest.mark.parametrize(
    ("volume", "directory", "variables"),
    [
        (
            "aws-iam-token",
            "/var/run/secrets/eks.amazonaws.com/serviceaccount",
            ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        ),
        (
            "eks-pod-identity-token",
            "/var/run/secrets/pods.eks.amazonaws.com/serviceaccount",
            ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
        ),
    ],
)
def test_sidecar_gets_the_role_from_an_eks_webhook_that_ran_first(volume, directory, variables):
    role = {variables[0]: f"{directory}/token", variables[1]: "a", "AWS_REGION": "eu-north-1"}
    env = [{"name": name, "value": value} for name, value in (role | {"HF_TOKEN": "b"}).items()]
    mount = {"name": volume, "mountPath": directory, "readOnly": True}
    token = {"serviceAccountToken": {"audience": "sts.amazonaws.com", "path": "token"}}
    volumes = [{"name": volume, "projected": {"sources": [token]}}]
    pod = labelled(container={"env": env, "volumeMounts": [mount]}, volumes=volumes)

    def given(**spec):
        [result] = admitted([], [pod], **spec)
        variables = environment(result, "piton")
        copied = {name: variables[name] for name in variables.keys() & {*role, "HF_TOKEN"}}
        return copied, mount in container(result, "piton")["volumeMounts"]

    assert given() == (role, True)
    assert given(storage={"url": "s3://abc", "credentialsSecretRef": {"name": "s"}}) == ({}, False)
    pod["metadata"]["annotations"] = {"eks.amazonaws.com/skip-containers": "other, piton"}
    assert given() == ({}, False)
