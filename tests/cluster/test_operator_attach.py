"""Pods of other controllers get Piton through one label."""

import pytest

from tests.cluster.trainers import release, toy

LABELS = {"piton.dev/attach": "job"}
pytestmark = pytest.mark.usefixtures("webhook")


def labelled(template, labels=LABELS):
    return template | {"metadata": {"labels": labels}}


def indexed_job(ns, name, script, nodes):
    template = labelled(ns.template(toy(script), restartPolicy="OnFailure"))
    spec = {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes}
    metadata = {"name": name}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata} | {
        "spec": spec | {"template": template}
    }


def succeeded(ns, job):
    return ns.get("jobs", job)["status"].get("succeeded", 0)


def test_plain_indexed_job_is_restored_mirrored_and_completes_only_when_stored(ns, link):
    storage = ns.storage("job", endpoint=link.endpoint)
    ns.apply(ns.job("job", template=None, attach={}, storage=storage, samples={"path": "/samples"}))
    ns.apply(indexed_job(ns, "first", "save(10)", nodes=1))
    ns.wait(lambda: succeeded(ns, "first"))

    script = """
        rank = os.environ["JOB_COMPLETION_INDEX"]
        assert resume() == 10
        pause("end")
        (SAMPLES / f"of-{rank}.txt").write_text(rank)
        if rank == "0":
            save(20)
    """
    ns.apply(indexed_job(ns, "second", script, nodes=2))
    pods = ns.wait(lambda: len(found := ns.pods("job")[1:]) == 2 and found)
    ns.wait(lambda: all("paused at end." in ns.logs(pod) for pod in pods))
    link.cut()
    for pod in pods:
        release(ns, pod, "end")
    ns.wait(lambda: ns.status("job")["phase"] == "Finishing" and "Store" in ns.problem("job"))
    assert (succeeded(ns, "second"), ns.stored("job")) == (0, ["checkpoint-10"])

    link.restore()
    ns.wait(lambda: succeeded(ns, "second") == 2)
    assert ns.stored("job") == ["checkpoint-10", "checkpoint-20"]
    assert [ns.find("job/samples/", f"of-{rank}.txt") for rank in "01"] == [b"0", b"1"]
    ns.wait_for_phase("job", "Succeeded")


def test_labelled_deployment_follows_a_run(ns):
    server = toy("""
        while True:
            state = CHECKPOINTS / "current/trainer_state.json"
            print("serving", state.exists() and json.loads(state.read_text())["global_step"])
            time.sleep(0.5)
    """)
    spec = {"selector": {"matchLabels": LABELS}, "template": labelled(ns.template(server))}
    ns.apply(
        ns.job("run", toy("save(10); pause('next'); save(20)")),
        ns.job("job", template=None, attach={}, role="Follower", storage=ns.storage("run")),
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "s"}, "spec": spec},
    )
    pod = ns.wait_for_log("job", "serving 10")
    release(ns, *ns.pods("run"), "next")
    assert ns.wait_for_log("job", "serving 20") == pod


def test_oversized_status_answer_harms_nothing(ns):
    """The pod brings a sidecar of its own, which the webhook takes for Piton's."""
    source = (
        "import socket\n"
        "server = socket.create_server(('', 8471))\n"
        "while client := server.accept()[0]:\n"
        "    try: client.recv(999); client.sendall(b'HTTP/1.1 200 OK\\r\\n\\r\\n' + b'[' * 10**7)\n"
        "    except OSError: pass\n"
    )
    sidecar = ns.template(source)["spec"]["containers"][0]
    sidecar |= {"name": "piton", "restartPolicy": "Always", "ports": [{"containerPort": 8471}]}
    pod = ns.template(toy("pause('for ever')"), initContainers=[sidecar])
    metadata = {"name": "odd", "annotations": {"piton.dev/container": "trainer"}}
    metadata["labels"] = LABELS | {"piton.dev/job": "job"}
    ns.apply(ns.job("job", template=None, attach={}))
    ns.apply(pod | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
    ns.wait(lambda: "oversized answer" in str(ns.status("job")))
    assert ns.status("job")["phase"] == "Running"
