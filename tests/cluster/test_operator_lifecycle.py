"""Deleted objects, suspension, shared volumes and followers, with real pods."""

import json

from tests.cluster.harness.cluster import CREDENTIALS
from tests.cluster.trainers import release, toy

ONE_STEP_EACH = toy("save(resume() + 1); pause('end')")


def patch(ns, resource, **spec):
    ns.kubectl("patch", resource, "--type=merge", "--patch", json.dumps({"spec": spec}))


def reach_step(ns, step):
    ns.wait(lambda: f"checkpoint-{step}" in ns.stored("job"))
    return ns.wait_for_phase("job", "Running")


def test_deleted_service_pod_and_job_heal_on_a_shared_volume(ns):
    script = toy("""
        step = resume()
        if os.environ["PET_NODE_RANK"] == "0":
            save(step + 1)
        pause("end")
    """)
    volume = {"path": f"/run/piton-{ns.name}", "type": "DirectoryOrCreate"}
    template = ns.template(
        script,
        container={"volumeMounts": [{"name": "shared", "mountPath": "/checkpoints"}]},
        volumes=[{"name": "shared", "hostPath": volume}],
    )
    checkpoints = {"path": "/checkpoints", "shared": True}
    ns.apply(ns.job("job", template=template, checkpoints=checkpoints, nodes=2, maxRestarts=0))
    reach_step(ns, 1)
    ns.kubectl("delete", "services", "--all")
    ns.wait(lambda: ns.list("services"))

    ns.kubectl("delete", "pod", max(ns.pods("job")), "--wait=false")
    status = reach_step(ns, 2)
    ns.kubectl("delete", "job", status["jobName"])
    status = reach_step(ns, 3)
    assert (status["attempt"], status["failures"], len(ns.list("jobs"))) == (3, 0, 1)


def test_suspension_by_a_queue_and_by_the_user_loses_nothing(ns):
    ns.apply(ns.job("job", ONE_STEP_EACH, maxRestarts=0))
    job = f"job/{reach_step(ns, 1)['jobName']}"
    patch(ns, job, suspend=True)
    ns.wait_for_phase("job", "Queued")
    ns.wait(lambda: not ns.pods("job"))
    patch(ns, job, suspend=False)
    assert reach_step(ns, 2)["attempt"] == 1

    patch(ns, "trainingjob/job", suspend=True, template=ns.template(toy("save(resume() + 100)")))
    ns.wait_for_phase("job", "Suspended")
    ns.wait(lambda: not ns.pods("job"))
    patch(ns, "trainingjob/job", suspend=False)
    status = ns.wait_for_phase("job", "Succeeded")
    assert (status["restarts"], status["failures"]) == (1, 0)  # The queue's preemption counts.
    assert ns.stored("job")[-1] == "checkpoint-102"


def test_follower_is_replaced_alone_and_ends_with_the_run_and_no_trainer_has_the_keys(ns):
    follower = {"role": "Follower", "storage": ns.storage("job"), "nodes": 2, "maxRestarts": 0}
    ns.apply(ns.job("job", ONE_STEP_EACH), ns.job("workers", toy("pause('ever')"), **follower))
    reach_step(ns, 1)
    [trainer] = ns.pods("job")
    look = "cat /proc/[0-9]*/environ; find /piton /run /checkpoints -type f -exec cat {} + || true"
    look = f"({look}) | tr -cd '[:print:]'"
    assert CREDENTIALS["AWS_SECRET_ACCESS_KEY"] in ns.exec(trainer, look, "piton")
    assert CREDENTIALS["AWS_SECRET_ACCESS_KEY"] not in ns.exec(trainer, look)

    ns.wait(lambda: sum("paused" in ns.logs(pod) for pod in ns.pods("workers")) == 2)
    deleted, kept = ns.pods("workers")
    ns.kubectl("delete", "pod", deleted)
    ns.wait_for_log("workers", "paused", besides=[deleted, kept])
    assert kept in ns.pods("workers")

    release(ns, trainer, "end")
    assert ns.wait_for_phase("workers", "Succeeded")["attempt"] == 1
    ns.wait(lambda: not ns.pods("workers"))
