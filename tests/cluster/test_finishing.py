"""Succeeded means stored, whatever Kubernetes makes of the pod's end."""

import pytest
import xxhash

from tests.cluster.trainers import release, toy

FINAL_MODEL = toy("""
    if not resume():
        save(10)
    pause("end")
    print("digest", write_weights(CHECKPOINTS / "final" / "model.safetensors", 8 * MIB))
""")
HUNDRED_FILES = toy("""
    pause("start")
    for number in range(100):
        (SAMPLES / f"{number}.txt").write_text(str(number))
    sys.exit(int(os.environ["EXIT"]))
""")


def assert_final_model_is_stored(ns, pod):
    stored = ns.find("job/files/", "final/model.safetensors")
    assert f"digest {xxhash.xxh3_128_hexdigest(stored)}" in ns.logs(pod)


def reach_a_slow_last_upload(ns, link):
    ns.apply(ns.job("job", FINAL_MODEL, storage=ns.storage("job", endpoint=link.endpoint)))
    ns.wait(lambda: ns.stored("job"))
    link.throttle(256 << 10)  # Over 30 s for the final model; the grace period is 5 s.
    [pod] = ns.pods("job")
    release(ns, pod, "end")
    ns.wait_for_phase("job", "Finishing")
    return pod


def test_final_model_that_outlasts_the_grace_period_is_stored_before_success(ns, link):
    pod = reach_a_slow_last_upload(ns, link)
    assert not any("final/" in key for key in ns.keys("job/files/"))

    assert ns.wait_for_phase("job", "Succeeded")["restarts"] == 0
    assert_final_model_is_stored(ns, pod)


def test_pod_lost_during_the_last_upload_is_not_a_success(ns, link):
    first = reach_a_slow_last_upload(ns, link)
    ns.evict(first)

    second = ns.wait_for_log("job", "resumed 10.", besides=[first])
    link.restore()
    release(ns, second, "end")
    assert ns.wait_for_phase("job", "Succeeded")["restarts"] == 1
    assert_final_model_is_stored(ns, second)


def test_evicted_trainer_that_exits_zero_is_restarted(ns):
    script = toy("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        if not resume():
            save(10)
            pause("for ever")
        save(20)
    """)
    ns.apply(ns.job("job", script, maxRestarts=0))
    ns.wait(lambda: ns.stored("job"))
    ns.evict(*ns.pods("job"))

    status = ns.wait_for_phase("job", "Succeeded")
    assert (status["restarts"], status["failures"]) == (1, 0)
    assert ns.stored("job") == ["checkpoint-10", "checkpoint-20"]


def start_hundred_files(ns, code, **spec):
    template = ns.template(HUNDRED_FILES, container={"env": [{"name": "EXIT", "value": code}]})
    template["spec"]["terminationGracePeriodSeconds"] = 3600  # Nothing may wait this out.
    ns.apply(ns.job("job", template=template, samples={"path": "/samples"}, maxRestarts=0, **spec))
    return ns.wait_for_log("job", "paused at start.")


def assert_pod_ends_with_all_samples_stored(ns, pod, phase):
    ns.wait_for_phase("job", phase)
    ns.wait(lambda: ns.get("pods", pod)["status"]["phase"] == phase)
    names = {key.rpartition("/")[2] for key in ns.keys("job/samples/") if key.endswith(".txt")}
    assert names == {f"{number}.txt" for number in range(100)}


@pytest.mark.parametrize(("code", "phase"), [("0", "Succeeded"), ("1", "Failed")])
def test_sidecar_does_not_keep_the_job_running(ns, code, phase):
    pod = start_hundred_files(ns, code)
    release(ns, pod, "start")
    assert_pod_ends_with_all_samples_stored(ns, pod, phase)


def test_hanging_store_holds_the_end_back_and_says_so(ns, link):
    pod = start_hundred_files(ns, "0", storage=ns.storage("job", endpoint=link.endpoint))
    link.hang()
    release(ns, pod, "start")
    ns.wait(lambda: ns.status("job")["phase"] == "Finishing" and "Store" in ns.problem("job"))

    link.restore()
    assert_pod_ends_with_all_samples_stored(ns, pod, "Succeeded")
