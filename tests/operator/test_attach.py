"""Working out the rank, the count and the attempt of another controller's pod."""

import json
import re

import pytest

from piton_operator.builders.attach import attach
from piton_operator.names import JOBS
from piton_operator.spec import RefusedError
from tests.operator.samples import DEFAULTS, environment, pod_settings, template, training_job

INDEX = "batch.kubernetes.io/job-completion-index"
FROM_INDEX = {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}}
JOBSET = "jobset.sigs.k8s.io"


def attached(annotations=None, env=None, job=None, policy="Never", owned=True, **spec):
    variables = [
        {"name": name, **({"value": value} if isinstance(value, str) else value)}
        for name, value in (env or {}).items()
    ]
    pod = template({"env": variables}, restartPolicy=policy, terminationGracePeriodSeconds=30)
    owners = [{"controller": True, "uid": "owner-uid"}] * owned
    pod["metadata"] = {"annotations": annotations or {}, "ownerReferences": owners}
    return attach(
        pod, training_job(attach={}, **spec), {JOBS: {"spec": job}} if job else {}, DEFAULTS
    )


def of(count):
    return {"completions": count, "parallelism": count}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (0, 1, "pod-uid")),
        ({"job": {"parallelism": 1}}, (0, 1, "pod-uid")),
        ({"annotations": {INDEX: "2"}, "job": of(3)}, (2, 3, "owner-uid")),
        ({"annotations": {INDEX: "1"}, "nodes": 2}, (1, 2, "owner-uid")),
        (
            {"annotations": {INDEX: "1"}, "env": {"PET_NODE_RANK": "3", "PET_NNODES": "4:4"}},
            (3, 4, "owner-uid"),
        ),
        (
            {
                "annotations": {INDEX: "1", f"{JOBSET}/jobset-uid": "s"}
                | {f"{JOBSET}/restart-attempt": "2"},
                "env": {"I": FROM_INDEX, "PET_NODE_RANK": "$(I)", "PET_NNODES": "2"},
            },
            (1, 2, "s-2"),
        ),
        (
            {
                "annotations": {"piton.dev/node-rank": "5", "piton.dev/nodes": "6"}
                | {"piton.dev/attempt": "x"},
                "env": {"PET_NODE_RANK": "0", "PET_NNODES": "1:8"},
            },
            (5, 6, "x"),
        ),
        ({"env": {"RANK": "1", "WORLD_SIZE": "2"}}, (1, 2, "owner-uid")),
        (
            {
                "annotations": {"piton.dev/attempt": "x"},
                "env": {"RANK": "1", "WORLD_SIZE": "2"},
                "job": of(1),
            },
            (1, 2, "x"),
        ),
        ({"role": "Follower", "job": of(5)}, (0, 1, "pod-uid")),
    ],
)
def test_rank_count_and_attempt(given, expected):
    pod = attached(**given)
    variables = environment(pod, "piton")
    nodes = json.loads(variables["PITON_JOB"]).get("nodes", 1)
    assert (int(variables["PITON_NODE_RANK"]), nodes, pod_settings(pod)["attempt"]) == expected
    assert "attemptNumber" not in pod_settings(pod)


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"job": of(2)}, "rank among 2 nodes is ambiguous"),
        ({"annotations": {INDEX: "1"}}, "rank 1 does not fit 1 node"),
        ({"annotations": {INDEX: "0"}, "job": {"completions": 4, "parallelism": 2}}, "2 of 4"),
        ({"annotations": {INDEX: "0", f"{JOBSET}/replicatedjob-replicas": "2"}}, "ambiguous"),
        ({"env": {"PET_NNODES": "1:4"}}, "PET_NNODES is not a fixed number"),
        ({"annotations": {"piton.dev/node-rank": "-1"}}, "piton.dev/node-rank is not"),
        ({"annotations": {INDEX: "0", "piton.dev/attempt": '"'}, "nodes": 2}, "piton.dev/attempt"),
        ({"annotations": {INDEX: "0"}, "nodes": 2, "owned": False}, "piton.dev/attempt"),
        ({"policy": "Always", "owned": False}, "restartPolicy Always"),
    ],
)
def test_ambiguity_is_refused_with_the_reason(given, text):
    with pytest.raises(RefusedError, match=re.escape(text)):
        attached(**given)


@pytest.mark.parametrize(
    ("given", "policy", "finish"),
    [("Never", "Never", True), ("OnFailure", "Never", True), ("Always", "Always", False)],
)
def test_injection_fits_the_restart_policy(given, policy, finish):
    spec = attached(policy=given)["spec"]
    assert spec["restartPolicy"] == policy
    assert ("piton-finish" in [container["name"] for container in spec["containers"]]) == finish


def test_second_injection_changes_nothing_even_after_another_webhook():
    pod = attached()
    pod["spec"]["initContainers"][0]["env"].append({"name": "AWS_ROLE_ARN", "value": "arn"})
    assert attach(pod, training_job(attach={}), {}, DEFAULTS) == pod


def test_sub_path_may_need_the_jobs_index_but_not_env_from():
    def with_sub_path(expression):
        trainer = {
            "env": [{"name": "JOB_COMPLETION_INDEX", **FROM_INDEX}],
            "envFrom": [{"secretRef": {"name": "settings"}}],
            "volumeMounts": [{"name": "a", "mountPath": "/checkpoints", "subPathExpr": expression}],
        }
        pod = template(trainer, restartPolicy="Never", volumes=[{"name": "a", "emptyDir": {}}])
        return attach(pod | {"metadata": {}}, training_job(attach={}), {}, DEFAULTS)

    variables = environment(with_sub_path("$(JOB_COMPLETION_INDEX)"), "piton")
    assert variables["JOB_COMPLETION_INDEX"] == "0"
    with pytest.raises(RefusedError, match="needs TEAM"):
        with_sub_path("$(TEAM)")
