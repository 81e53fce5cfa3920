"""The sidecar's memory does not grow with a file's size, and only a little with each file."""

import re

import pytest

from tests.cluster.trainers import release, toy


def limited_to(mib):
    return {"resources": {"limits": {"memory": f"{mib}Mi"}, "requests": {"cpu": "100m"}}}


def peak_mib(ns, pod):
    status = ns.exec(pod, "cat /proc/1/status", container="piton")
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) // 1024


def sidecar_restarts(ns, pod):
    return ns.get("pods", pod)["status"]["initContainerStatuses"][0]["restartCount"]


@pytest.mark.parametrize("mib", [512, pytest.param(4096, marks=pytest.mark.slow)])
def test_large_file_moves_both_ways_in_under_100_mib(ns, record_property, mib):
    script = toy(f"""
        if not resume():
            save(10, {mib} * MIB)
        pause("end")
    """)
    ns.apply(ns.job("job", script, sidecar=limited_to(100)))
    ns.wait(lambda: ns.stored("job"), timeout=600)
    [first] = ns.pods("job")
    peaks = {"up": peak_mib(ns, first)}
    assert sidecar_restarts(ns, first) == 0
    ns.evict(first)

    second = ns.wait_for_log("job", "resumed 10.", besides=[first])
    peaks["down"] = peak_mib(ns, second)
    record_property("peak MiB", peaks)
    assert max(peaks.values()) < 100
    assert sidecar_restarts(ns, second) == 0
    release(ns, second, "end")
    assert ns.wait_for_phase("job", "Succeeded")["restarts"] == 1


@pytest.mark.slow
def test_fifty_thousand_samples_fit_in_200_mib(ns, record_property):
    script = toy("""
        for number in range(50_000):
            (SAMPLES / f"{number}.txt").write_text(f"{number}\\n")
        import piton
        piton.wait_until_stored()
        pause("end")
    """)
    # The sidecar follows them all. Storing them all would only keep MinIO busy for minutes.
    samples = {"path": "/samples", "every": 25}
    ns.apply(ns.job("job", script, samples=samples, sidecar=limited_to(200)))
    ns.wait(lambda: any("paused" in ns.logs(pod) for pod in ns.pods("job")), timeout=600)
    [pod] = ns.pods("job")
    record_property("peak MiB", peak_mib(ns, pod))
    assert sidecar_restarts(ns, pod) == 0
    release(ns, pod, "end")

    ns.wait_for_phase("job", "Succeeded")
    assert sum(key.endswith(".txt") for key in ns.keys("job/samples/")) == 2_000


def test_sidecar_killed_in_an_upload_carries_on_beside_the_running_trainer(ns, link):
    script = toy("""
        save(10)
        pause("large")
        save(20, 200 * MIB)
        (CHECKPOINTS / "checkpoint-30").mkdir()
        (CHECKPOINTS / "checkpoint-30" / "config.json").write_text("{}")
        before = {path: path.stat().st_ino for path in CHECKPOINTS.rglob("*")}
        pause("kill")
        for process in Path("/proc").glob("[0-9]*"):
            if b"-m\\0piton_sidecar.pod\\0" in (process / "cmdline").read_bytes():
                os.kill(int(process.name), signal.SIGKILL)
                break
        pause("end")
        assert before == {path: path.stat().st_ino for path in CHECKPOINTS.rglob("*")}
        save(30)
    """)
    template = ns.template(script, shareProcessNamespace=True, securityContext={"runAsUser": 1000})
    storage = ns.storage(ns.name, endpoint=link.endpoint)
    ns.apply(ns.job("job", storage=storage, template=template, maxRestarts=0))
    ns.wait(lambda: ns.stored(ns.name))
    [pod] = ns.pods("job")

    def open_uploads():
        # With no key, MinIO lists the uploads of every bucket.
        uploads = ns.cluster.s3._list_multipart_uploads(ns.bucket).uploads
        return [upload for upload in uploads if upload.object_name.startswith(f"{ns.name}/")]

    link.throttle(256 << 10)
    release(ns, pod, "large")
    ns.wait(open_uploads)
    release(ns, pod, "kill")
    ns.wait(lambda: sidecar_restarts(ns, pod) == 1)
    link.restore()
    ns.wait(lambda: "checkpoint-20" in ns.stored(ns.name))
    release(ns, pod, "end")

    assert ns.wait_for_phase("job", "Succeeded")["restarts"] == 0
    assert ns.stored(ns.name) == ["checkpoint-10", "checkpoint-20", "checkpoint-30"]
    assert open_uploads() == []


@pytest.mark.slow
def test_restore_into_memory_is_not_capped_by_the_default_limit(ns):
    """The kernel charges those pages to the sidecar, which writes them."""
    script = toy("""
        if not resume():
            save(10, 1100 * MIB)
            pause("for ever")
    """)
    template = ns.template(
        script,
        container={"volumeMounts": [{"name": "ram", "mountPath": "/checkpoints"}]},
        volumes=[{"name": "ram", "emptyDir": {"medium": "Memory"}}],
    )
    ns.apply(ns.job("job", template=template, maxRestarts=0))
    ns.wait(lambda: ns.stored("job"))
    ns.evict(*ns.pods("job"))

    ns.wait_for_phase("job", "Succeeded")
    ns.wait_for_log("job", "resumed 10.")
