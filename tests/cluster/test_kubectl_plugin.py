"""`kubectl piton` finds the store from the TrainingJob, with the user's own rights."""

import json

import pytest

from tests.cluster.harness.cluster import STORE_NAMESPACE
from tests.cluster.harness.shell import ClusterError, run
from tests.cluster.trainers import toy
from tests.support.servers import free_port


def test_the_plugin_reads_a_jobs_run_through_a_port_forward(ns, tmp_path):
    storage = ns.storage("gpt", endpoint=f"http://minio.{STORE_NAMESPACE}:9000")
    ns.apply(ns.job("gpt", toy("save(10)"), storage=storage))
    ns.wait_for_phase("gpt", "Succeeded")

    listed = json.loads(run("kubectl", "piton", "ls", "gpt", "--json", "-n", ns.name))
    assert [each["name"] for each in listed] == ["checkpoint-10"]
    run("kubectl", "piton", "-n", ns.name, "restore", "gpt", tmp_path / "back")
    assert (tmp_path / "back/checkpoint-10/trainer_state.json").exists()

    checks = json.loads(run("kubectl", "piton", "doctor", "gpt", "--json", "-n", ns.name))
    assert checks[0]["detail"].startswith("http://127.0.0.1:")

    closed = ns.storage("gpt", endpoint=f"http://127.0.0.1:{free_port()}")
    ns.apply(ns.job("closed", storage=closed, suspend=True))
    with pytest.raises(ClusterError, match="pass another with --endpoint"):
        run("kubectl", "piton", "ls", "closed", "-n", ns.name)

    ns.kubectl("delete", "secret", "s3")
    with pytest.raises(ClusterError, match=r"cannot read secret/s3.*--own-credentials"):
        run("kubectl", "piton", "ls", "gpt", "-n", ns.name)
