"""`helm upgrade` with jobs in flight."""

import json
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.cluster.harness import images, install
from tests.cluster.harness.namespace import Namespace
from tests.cluster.harness.shell import ROOT, WORK, run
from tests.cluster.trainers import release, toy

FIRST_RELEASE = "a05b26c"
RELEASE = "piton", f"--namespace={install.NAMESPACE}"
LABEL = {"piton.dev/attach": "attached"}
TWO_STEPS = toy("save(resume() + 10); pause('next'); save(resume() + 10)")

pytestmark = [pytest.mark.alone, pytest.mark.slow, pytest.mark.usefixtures("webhook")]


@contextmanager
def restored_afterwards(cluster):
    """Yields the image of this checkout."""
    image = cluster.image
    try:
        yield image
    finally:
        install.RECORD.write_text("{}")
        install.ensure("helm", image)


def install_first_release(cluster):
    with tempfile.TemporaryDirectory(dir=WORK) as directory:
        run("git", "archive", f"--output={directory}/source.tar", FIRST_RELEASE)
        run("tar", "--extract", f"--file={directory}/source.tar", f"--directory={directory}")
        backend, image = cluster.backend, f"{images.PITON}:{FIRST_RELEASE}"
        dockerfile = Path(directory, "Dockerfile")
        images.provide(backend, image, "", lambda: backend.build(image, dockerfile, directory))
        install.uninstall("helm")
        chart, values = f"{directory}/charts/piton", install.image_values(image)
        cluster.helm("install", *RELEASE, chart, values, "--create-namespace", "--wait")
    install.RECORD.write_text(json.dumps({"method": "helm", "image": image}))
    return image


def upgrade(cluster, *values):
    cluster.helm("upgrade", *RELEASE, ROOT / "charts/piton", "--reuse-values", *values)
    cluster.scale_operator(install.REPLICAS)


def sidecar(ns, pod):
    return ns.get("pods", pod)["status"]["initContainerStatuses"][0]


def test_jobs_of_the_first_release_carry_on_and_resume_with_the_new_sidecar(ns, cluster):
    operator = Namespace(cluster, install.NAMESPACE)
    with restored_afterwards(cluster) as image:
        old_image = install_first_release(cluster)
        [certificate] = operator.list("secrets", "app.kubernetes.io/name=piton")
        template = ns.template(TWO_STEPS, restartPolicy="Never") | {"metadata": {"labels": LABEL}}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "attached"}}
        ns.apply(
            ns.job("finishes", TWO_STEPS),
            ns.job("evicted", TWO_STEPS),
            ns.job("failed", "1 / 0", maxRestarts=0),
            ns.job("attached", template=None, attach={}),
            job | {"spec": {"template": template}},
        )
        running = ("finishes", "evicted", "attached")
        pods = {name: ns.wait_for_log(name, "paused at next.") for name in running}
        ns.wait(lambda: all(ns.status(name).get("lastCheckpoint") for name in running))
        ns.wait_for_phase("failed", "Failed")

        upgrade(cluster, install.image_values(image))

        ns.wait(lambda: ns.status("failed").get("failedSpec"))
        assert (
            operator.get("secrets", certificate["metadata"]["name"])["data"] == certificate["data"]
        )
        for name, pod in pods.items():
            assert (sidecar(ns, pod)["image"], sidecar(ns, pod)["restartCount"]) == (old_image, 0)
            assert "EditPending" not in str(ns.status(name))
        ns.evict(pods["evicted"])
        pods["evicted"] = ns.wait_for_log("evicted", "resumed 10.", besides=[pods["evicted"]])
        assert sidecar(ns, pods["evicted"])["image"] == image
        for pod in pods.values():
            release(ns, pod, "next")
        assert [ns.wait_for_phase(name, "Succeeded")["restarts"] for name in running] == [0, 1, 0]
        assert [ns.stored(name)[-1][-2:] for name in running] == ["20", "30", "20"]

        assert ns.status("failed")["attempt"] == 1
        ns.apply(ns.job("failed", toy("save(10)"), maxRestarts=0))
        ns.wait(lambda: ns.status("failed")["phase"] == "Succeeded")


def test_webhook_answers_throughout_an_upgrade_that_sets_a_default_store(ns, cluster):
    ns.apply(ns.job("attached", template=None, attach={}))
    pod = ns.template("", restartPolicy="Never") | {"metadata": {"name": "a", "labels": LABEL}}
    answers, over = [], threading.Event()

    def keep_asking():
        while not over.wait(0.1):
            answers.append(cluster.api.dry_run(ns.name, "pods", pod))

    storage = {key: value for key, value in ns.storage("").items() if key != "url"}
    proxy = [{"name": "NO_PROXY", "value": "a,b"}]
    with restored_afterwards(cluster):
        asker = threading.Thread(target=keep_asking)
        asker.start()
        try:
            upgrade(
                cluster, f"--set-json=storage={json.dumps(storage)},sidecar.env={json.dumps(proxy)}"
            )
        finally:
            over.set()
            asker.join()
        assert len(answers) > 10
        assert [answer for answer in answers if "piton-finish" not in answer] == []

        ns.apply(ns.job("short", TWO_STEPS, storage={"url": ns.url("short")}))
        ns.wait(lambda: ns.status("short").get("lastCheckpoint"))
        assert ns.exec(*ns.pods("short"), "echo $NO_PROXY", "piton") == "a,b\n"
        assert "checkpoint-10" in cluster.kubectl("piton", "ls", "short", "-n", ns.name)
