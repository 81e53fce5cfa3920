"""Pods as other controllers build them, each before that controller's own webhook has run.

The labels, variables, owners and init containers are those of Kubeflow's training operator 1.9,
and of Volcano, LeaderWorkerSet and JobSet in August 2026. Each function returns the owners and
the pods, in the order of their ranks.
"""

import copy

from piton_operator.builders.owners import owner_names
from tests.operator.samples import template

INDEX = "batch.kubernetes.io/job-completion-index"
JOBSET = "jobset.sigs.k8s.io"
LWS = "leaderworkerset.sigs.k8s.io"
LABEL = {"piton.dev/attach": "gpt"}


def labelled(**pod):
    return template(**{"restartPolicy": "Never", **pod}) | {"metadata": {"labels": dict(LABEL)}}


def owner(api_version, kind, name, spec, **metadata):
    metadata = {"name": name, "uid": f"uid-of-{name}", **metadata}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def found_for(pod, owners):
    """Those of `owners` that the webhook would read for this pod."""
    return {
        kind: body
        for kind, name in owner_names(pod).items()
        for body in owners
        if (body["apiVersion"], f"{body['kind'].lower()}s", body["metadata"]["name"])
        == (f"{kind.group}/{kind.version}", kind.plural, name)
    }


def pod_of(parent, name, pod_template, labels=(), annotations=(), env=()):
    pod = copy.deepcopy(pod_template) | {"apiVersion": "v1", "kind": "Pod"}
    reference = {key: parent[key] for key in ("apiVersion", "kind")} | {"controller": True}
    reference |= {key: parent["metadata"][key] for key in ("name", "uid")}
    pod["metadata"] = {
        "name": name,
        "labels": pod.get("metadata", {}).get("labels", {}) | dict(labels),
        "annotations": pod.get("metadata", {}).get("annotations", {}) | dict(annotations),
        "ownerReferences": [reference],
    }
    for container in pod["spec"]["containers"]:
        added = [{"name": key, "value": str(value)} for key, value in dict(env).items()]
        container["env"] = container.get("env", []) + added
    return pod


def _wait_in_init_container(pod, name, script):
    image = pod["spec"]["containers"][0]["image"]
    container = {"name": name, "image": image, "command": ["sh", "-c", script]}
    pod["spec"].setdefault("initContainers", []).append(container)


def pytorch_job(pod_template, workers, *, master=True, parent=None):
    """With 8 processes on each node, which WORLD_SIZE counts and RANK does not."""
    parent = parent or owner("kubeflow.org/v1", "PyTorchJob", "gpt", {})
    replicas = [("master", 0)] * master + [("worker", index) for index in range(workers)]
    pods = []
    for rank, (role, index) in enumerate(replicas):
        labels = {"job-name": "gpt", "replica-type": role, "replica-index": str(index)}
        labels = {f"training.kubeflow.org/{key}": value for key, value in labels.items()}
        env = {"PET_NPROC_PER_NODE": 8, "PET_NNODES": len(replicas)}
        if master:
            env |= dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), "gpt-master-0")
            env |= {"WORLD_SIZE": 8 * len(replicas), "RANK": rank, "PET_NODE_RANK": rank}
        pods.append(pod_of(parent, f"gpt-{role}-{index}", pod_template, labels, env=env))
        if master and role == "worker":
            # The real one uses nslookup, which the tests' image lacks.
            script = "until getent hosts gpt-master-0; do sleep 2; done"
            _wait_in_init_container(pods[-1], "init-pytorch", script)
    return [], pods


def volcano_job(tasks, *, pytorch_plugin=False, retries=0):
    parent = owner("batch.volcano.sh/v1alpha1", "Job", "gpt", {"tasks": tasks})
    pods, size = [], sum(task["replicas"] for task in tasks)
    for task in tasks:
        for index in range(task["replicas"]):
            labels = {"job-name": "gpt", "task-spec": task["name"], "task-index": str(index)}
            labels = {f"volcano.sh/{key}": value for key, value in labels.items()}
            annotations = labels | {"volcano.sh/job-retry-count": str(retries)}
            env, is_worker = {"VC_TASK_INDEX": index}, task["name"] == "worker"
            if pytorch_plugin:
                env |= {"MASTER_ADDR": "gpt-master-0.gpt", "WORLD_SIZE": size}
                env |= {"RANK": index + is_worker}
            name = f"gpt-{task['name']}-{index}"
            pods.append(pod_of(parent, name, task["template"], labels, annotations, env))
            if pytorch_plugin and is_worker:
                script = "until nc -z gpt-master-0.gpt 23456; do sleep 2; done"
                _wait_in_init_container(pods[-1], "wait-for-master", script)
    return [parent], pods


def leader_worker_set(worker, size, *, leader=None, **spec):
    templates = {"size": size, "workerTemplate": worker}
    templates |= {"leaderTemplate": leader} if leader else {}
    spec["leaderWorkerTemplate"] = templates
    parent = owner("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "gpt", spec)
    labels, annotations = {f"{LWS}/name": "gpt"}, {f"{LWS}/size": str(size)}
    leaders = owner("apps/v1", "StatefulSet", "gpt", {"replicas": 1})
    first = labels | {f"{LWS}/worker-index": "0"}
    pods = [pod_of(leaders, "gpt-0", leader or worker, first, annotations)]
    workers = owner("apps/v1", "StatefulSet", "gpt-0", {"replicas": size - 1})
    labels[f"{LWS}/group-index"], annotations[f"{LWS}/leader-name"] = "0", "gpt-0"
    pods += [pod_of(workers, f"gpt-0-{n}", worker, labels, annotations) for n in range(1, size)]
    return [parent], pods


def replicated_job(name, pod_template, pods=1, **fields):
    spec = {"completions": pods, "parallelism": pods, "template": pod_template}
    return {"name": name, "replicas": 1, "template": {"spec": spec}, **fields}


def job_set(*replicated_jobs, **spec):
    spec["replicatedJobs"] = list(replicated_jobs)
    owners, pods = [owner("jobset.x-k8s.io/v1alpha2", "JobSet", "gpt", spec)], []
    for each in replicated_jobs:
        job_spec = each["template"]["spec"] | {"completionMode": "Indexed"}
        for number in range(each["replicas"]):
            owners.append(owner("batch/v1", "Job", f"gpt-{each['name']}-{number}", job_spec))
            given = {"jobset-name": "gpt", "jobset-uid": "uid-of-gpt", "restart-attempt": 0}
            given |= {"replicatedjob-name": each["name"], "job-index": number}
            given |= {"replicatedjob-replicas": each["replicas"]}
            for index in range(job_spec["completions"]):
                tags = {f"{JOBSET}/{key}": str(value) for key, value in given.items()}
                tags[INDEX], name = str(index), f"{owners[-1]['metadata']['name']}-{index}-abcde"
                pods.append(pod_of(owners[-1], name, job_spec["template"], tags, tags))
    return owners, pods


def stateful_set(pod_template, replicas, *, first=0, management="Parallel"):
    spec = {"replicas": replicas, "ordinals": {"start": first}, "podManagementPolicy": management}
    spec |= {"selector": {"matchLabels": LABEL}, "template": pod_template}
    parent = owner("apps/v1", "StatefulSet", "gpt", spec)
    return [parent], [pod_of(parent, f"gpt-{first + n}", pod_template) for n in range(replicas)]


def deployment(pod_template, revision, *, newest=None):
    def made(kind, name, number):
        annotations = {"deployment.kubernetes.io/revision": str(number)}
        return owner("apps/v1", kind, name, {"replicas": 1}, annotations=annotations)

    replica_set = made("ReplicaSet", f"gpt-hash{revision}", revision)
    labels = {"pod-template-hash": f"hash{revision}"}
    pod = pod_of(replica_set, f"gpt-hash{revision}-abcde", pod_template, labels)
    return [made("Deployment", "gpt", newest or revision), replica_set], [pod]
