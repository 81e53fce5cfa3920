"""Attached trainers under controllers that order, replace and roll out pods in their own ways."""

import pytest

from tests.cluster.trainers import release, toy
from tests.operator import controllers

LABEL = controllers.LABEL
NODE_0_SAVES = toy("""
    step = resume()
    if os.environ["PITON_NODE_RANK"] == "0":
        save(step + 10)
    pause("end")
""")

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("webhook")]


@pytest.fixture(autouse=True)
def _training_job(ns):
    ns.apply(ns.job("gpt", template=None, attach={}))


def labelled(ns, script, **pod):
    return ns.template(script, **pod) | {"metadata": {"labels": LABEL}}


def workload(ns, kind, script, **spec):
    spec |= {"selector": {"matchLabels": LABEL}, "template": labelled(ns, script)}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "gpt"}, "spec": spec}


def all_resume(ns, step, pods):
    ns.wait(lambda: all(f"resumed {step}." in ns.logs(pod) for pod in pods))
    ns.wait(lambda: f"checkpoint-{step + 10}" in ns.stored("gpt"))


def test_pytorch_jobs_worker_that_waits_for_the_masters_address_does_not_deadlock(ns):
    # A ConfigMap stands in for the PyTorchJob, so that the pods are not collected as orphans.
    ns.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "gpt"}})
    template = labelled(ns, NODE_0_SAVES, restartPolicy="OnFailure")
    _, pods = controllers.pytorch_job(template, 1, parent=ns.get("configmaps", "gpt"))
    # Like the controller's, this Service gives the master an address only once it is ready.
    spec = {"clusterIP": "None", "selector": pods[0]["metadata"]["labels"]}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "gpt-master-0"}}
    ns.apply(service | {"spec": spec}, *pods)

    all_resume(ns, 0, ns.pods("gpt"))
    for pod in ns.pods("gpt"):
        release(ns, pod, "end")
    assert ns.wait_for_phase("gpt", "Succeeded")["lastCheckpoint"]["name"] == "checkpoint-10"


def test_stateful_sets_pods_are_two_nodes_and_start_again_together(ns):
    pods = "gpt-0", "gpt-1"
    ns.apply(workload(ns, "StatefulSet", NODE_0_SAVES, replicas=2, podManagementPolicy="Parallel"))
    all_resume(ns, 0, pods)
    assert [ns.exec(pod, "echo $PITON_NODE_RANK") for pod in pods] == ["0\n", "1\n"]
    ns.evict("gpt-1")
    all_resume(ns, 10, pods)
    ns.force_delete("gpt-0")
    all_resume(ns, 20, pods)


def test_rollout_hands_the_run_to_the_new_pod(ns):
    ns.apply(workload(ns, "Deployment", NODE_0_SAVES))
    ns.wait(lambda: ns.stored("gpt"))
    ns.kubectl("rollout", "restart", "deployment/gpt")
    ns.kubectl("rollout", "status", "deployment/gpt", "--timeout=6m")
    ns.wait(lambda: ns.status("gpt").get("lastCheckpoint", {}).get("name") == "checkpoint-20")
    ns.wait(lambda: len(ns.pods("gpt")) == 1 and not ns.problem("gpt"))


def test_deployments_trainer_that_keeps_exiting_is_backed_off(ns):
    ns.apply(workload(ns, "Deployment", "raise ValueError('no data')"))
    ns.wait(lambda: ns.status("gpt").get("failures", 0) >= 2)
    assert "ValueError: no data" in ns.status("gpt")["lastAttempt"]["message"]
    ns.wait(lambda: "the next pod is admitted at" in str(ns.list("events")))


def test_pod_whose_predecessor_was_killed_is_told_so(ns, link):
    storage = ns.storage("gpt", endpoint=link.endpoint)
    ns.apply(ns.job("gpt", template=None, attach={}, storage=storage))
    ns.apply(workload(ns, "Deployment", NODE_0_SAVES))
    ns.wait(lambda: ns.stored("gpt"))
    [killed] = ns.pods("gpt")
    link.cut()  # So that it cannot release the lock.
    ns.kubectl("delete", "pod", killed)
    link.restore()

    pod = ns.wait_for_log("gpt", "resumed 10.")
    assert ns.get("pods", pod)["metadata"]["annotations"]["piton.dev/gone-predecessor"] == killed
