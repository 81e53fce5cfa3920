"""TrainingJobs in the queue of a real Kueue. `make test-kueue` runs these."""

import os

import pytest

from tests.cluster.harness import kueue
from tests.cluster.trainers import release, toy

pytestmark = pytest.mark.skipif(not os.environ.get("KUEUE"), reason="run by `make test-kueue`")

QUEUE = {"kueue.x-k8s.io/queue-name": "queue"}
ONE_STEP_EACH = toy("save(resume() + 10); pause('end')")

# A trainer for the preemption test saves step 10, and prints "paused at work." It saves step 20
# only when it is told of the preemption, and ends by itself when it has resumed from that.
SAVES_ON_SIGTERM = toy("""
    if not resume():
        signal.signal(signal.SIGTERM, lambda *_: (save(20), sys.exit(0)))
        save(10)
        pause("work")
""")
SAVES_ON_REQUEST = toy("""
    import piton

    if not resume():
        save(10)
        piton.should_save()
        print("paused at work.")
        while True:
            time.sleep(0.05)
            if piton.should_save():
                with piton.saving():
                    save(20)
""")
SAVING_ON_NOTICE = {"SIGTERM": (SAVES_ON_SIGTERM, {}), "hook": (SAVES_ON_REQUEST, {"hook": True})}
"""Each way to save on notice: the trainer, and what it adds to spec.checkpoints."""


@pytest.fixture
def queue(ns):
    """Has room for two pods, and returns a function that makes a TrainingJob in it."""
    kueue.ensure(ns.cluster.backend)

    def kueue_object(kind, name, **fields):
        metadata = {"name": name}
        return {
            "apiVersion": "kueue.x-k8s.io/v1beta2",
            "kind": kind,
            "metadata": metadata,
            **fields,
        }

    quotas = {"pods": 2, "cpu": 100, "memory": "100Gi"}
    resources = [{"name": name, "nominalQuota": amount} for name, amount in quotas.items()]
    group = {"coveredResources": list(quotas), "flavors": [{"name": "any", "resources": resources}]}
    spec = {"namespaceSelector": {}, "resourceGroups": [group]}
    spec["preemption"] = {"withinClusterQueue": "LowerPriority"}
    ns.apply(
        kueue_object("ClusterQueue", ns.name, spec=spec),
        kueue_object("LocalQueue", "queue", spec={"clusterQueue": ns.name}),
        kueue_object("WorkloadPriorityClass", ns.name, value=1000),
    )

    def job(name, script, *, urgent=False, grace=5, **spec):
        body = ns.job(
            name, template=ns.template(script, terminationGracePeriodSeconds=grace), **spec
        )
        priority = {"kueue.x-k8s.io/priority-class": ns.name} if urgent else {}
        body["metadata"]["labels"] = QUEUE | priority
        return body

    yield job
    ns.kubectl("delete", "clusterqueue,workloadpriorityclass", ns.name, "--wait=false")


def test_two_nodes_are_admitted_together_or_not_at_all(ns, queue):
    first = queue("first", ONE_STEP_EACH)
    first["metadata"]["labels"] = first["metadata"]["labels"] | {"team": "vision"}
    first["metadata"]["annotations"] = {"example.com/cost-centre": "42"}
    ns.apply(first)
    pod = ns.wait_for_log("first", "paused at end.")
    for metadata in (ns.get("pods", pod)["metadata"], ns.list("jobs")[0]["metadata"]):
        assert metadata["labels"]["team"] == "vision"
        assert metadata["annotations"]["example.com/cost-centre"] == "42"

    ns.apply(queue("pair", toy("os.environ['PET_NODE_RANK'] == '0' and save(10)"), nodes=2))
    ns.wait_for_phase("pair", "Queued")
    ns.wait(lambda: "insufficient unused quota for pods" in str(ns.list("workloads")))
    assert (ns.pods("pair"), len(ns.list("workloads"))) == ([], 2)

    release(ns, pod, "end")
    assert ns.wait_for_phase("pair", "Succeeded")["restarts"] == 0
    assert (len(ns.pods("pair")), ns.stored("pair")) == (2, ["checkpoint-10"])


@pytest.mark.parametrize("way", SAVING_ON_NOTICE)
def test_preempted_job_saves_on_notice_and_resumes_from_that_save(ns, queue, way):
    script, settings = SAVING_ON_NOTICE[way]
    checkpoints = {"path": "/checkpoints", **settings}
    ns.apply(queue("low", script, grace=60, checkpoints=checkpoints, maxRestarts=0))
    ns.wait_for_log("low", "paused at work.")
    ns.wait(lambda: ns.status("low").get("lastCheckpoint"))

    ns.apply(queue("high", toy("pause('end')"), urgent=True, nodes=2))
    ns.wait_for_phase("high", "Running")
    ns.wait(lambda: not ns.pods("low"))
    assert (ns.status("low")["phase"], ns.stored("low")[-1]) == ("Queued", "checkpoint-20")

    for pod in ns.pods("high"):
        release(ns, pod, "end")
    status = ns.wait_for_phase("low", "Succeeded")
    ns.wait_for_log("low", "resumed 20.")
    assert (status["attempt"], status["restarts"], status["failures"]) == (1, 1, 0)


def test_job_that_was_killed_at_preemption_does_not_wait_out_the_lease(ns, queue, link):
    """The store is cut off during the grace period, so the lock is never released."""
    storage = ns.storage("low", endpoint=link.endpoint)
    ns.apply(queue("low", ONE_STEP_EACH, storage=storage))
    killed = ns.wait_for_log("low", "paused at end.")
    ns.wait(lambda: ns.status("low").get("lastCheckpoint"))
    link.cut()
    ns.apply(queue("high", "", urgent=True, nodes=2))
    ns.wait(lambda: killed not in ns.pods("low"))
    link.restore()

    pod = ns.wait_for_log("low", "resumed 10.")
    assert ns.get("pods", pod)["metadata"]["annotations"]["piton.dev/gone-predecessor"] == killed


def test_eviction_of_pods_that_are_not_ready_names_kueues_timeout(ns, queue):
    ns.apply(ns.job("holder", ONE_STEP_EACH, storage=ns.storage("run")))
    ns.wait_for_log("holder", "paused at end.")
    ns.apply(queue("waiter", ONE_STEP_EACH, storage=ns.storage("run")))
    ns.wait(lambda: "waitForPodsReady.timeout" in str(ns.status("waiter")))
    assert "waited for the lock" in ns.describe("waiter")
    assert "PodsReadyTimeout" in str(ns.list("workloads"))
