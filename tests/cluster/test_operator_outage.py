"""Training does not depend on the operator being there."""

from contextlib import contextmanager

import pytest

from tests.cluster.harness import install
from tests.cluster.harness.namespace import Namespace
from tests.cluster.trainers import release, toy


@contextmanager
def operator_gone(cluster):
    """With Helm: uninstalled, and afterwards installed again and tested."""
    if cluster.installed_by != "helm":
        cluster.scale_operator(0)
        yield
        cluster.scale_operator(install.REPLICAS)
        return
    release_name = "piton", f"--namespace={cluster.operator_namespace}"
    operator, image = Namespace(cluster, cluster.operator_namespace), cluster.image
    try:
        cluster.helm("uninstall", *release_name)
        operator.wait(lambda: not operator.list("pods", "app.kubernetes.io/name=piton"))
        yield
    finally:
        install.RECORD.write_text("{}")
        install.ensure("helm", image)
    cluster.helm("test", *release_name)


@pytest.mark.alone
def test_jobs_carry_on_without_the_operator_and_end_correctly_when_it_returns(ns, cluster):
    scripts = {
        "finishes": "pause('go'); save(1)",
        "fails": "pause('go'); save(1); print('KeyError: loss'); sys.exit(3)",
        "evicted": "resume() or (save(1), pause('ever'))",
    }
    ns.apply(*(ns.job(name, toy(script), maxRestarts=0) for name, script in scripts.items()))
    ns.apply(ns.job("attached", template=None, attach={}))
    doomed = Namespace(cluster)
    doomed.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": doomed.name}})
    doomed.apply(doomed.job("job"))
    doomed.wait(lambda: doomed.pods("job"))
    pods = {name: ns.wait_for_log(name, "paused") for name in scripts}
    ns.wait(lambda: ns.stored("evicted"))

    with operator_gone(cluster):
        cluster.kubectl("delete", "namespace", doomed.name, "--wait=false")
        unrelated = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "unrelated"}}
        ns.apply(unrelated | ns.template("print('started')", restartPolicy="Never"))
        labelled = ns.template("", restartPolicy="Never") | unrelated
        labelled["metadata"] = {"name": "labelled", "labels": {"piton.dev/attach": "attached"}}
        if cluster.installed_by == "helm":
            assert "attach.piton.dev" in cluster.api.dry_run(ns.name, "pods", labelled)
        ns.evict(pods["evicted"])
        for name in ("finishes", "fails"):
            release(ns, pods[name], "go")
        ns.wait(lambda: ns.stored("finishes") and ns.stored("fails"))
        ns.wait(lambda: "started" in ns.logs("unrelated") and not ns.pods("evicted"))
        ns.wait(lambda: doomed.name not in cluster.kubectl("get", "namespaces"))
        assert ns.status("finishes")["phase"] != "Succeeded"

    assert ns.wait_for_phase("finishes", "Succeeded")["attempt"] == 1
    assert (
        'status 3. Its last error was "KeyError: loss"'
        in ns.wait_for_phase("fails", "Failed")["message"]
    )
    assert ns.wait_for_phase("evicted", "Succeeded")["restarts"] == 1

    if cluster.installed_by == "helm":
        assert "piton-finish" in cluster.api.dry_run(ns.name, "pods", labelled)

    cluster.restart_api_server()
    ns.apply(ns.job("later", template=ns.template("", nodeSelector={"no": "node"})))
    ns.wait(lambda: ns.status("later").get("attempt"))
