"""`kubectl piton` finds the store from the TrainingJob, with the user's own rights."""

import json
import os
import sys

import pytest

from tests.cluster.harness.shell import ClusterError, run
from tests.cluster.trainers import toy


def test_the_plugin_reads_a_jobs_run_through_a_port_forward(ns, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    ns.apply(ns.job("gpt", toy("save(10)")))
    ns.wait_for_phase("gpt", "Succeeded")

    listed = json.loads(run("kubectl", "piton", "ls", "gpt", "--json", "-n", ns.name))
    assert [each["name"] for each in listed] == ["checkpoint-10"]
    run("kubectl", "piton", "-n", ns.name, "restore", "gpt", tmp_path / "back")
    assert (tmp_path / "back/checkpoint-10/trainer_state.json").exists()

    checks = json.loads(run("kubectl", "piton", "doctor", "gpt", "--json", "-n", ns.name))
    assert checks[0]["detail"].startswith("http://127.0.0.1:")

    ns.kubectl("delete", "secret", "s3")
    with pytest.raises(ClusterError, match=r"cannot read secret/s3.*--own-credentials"):
        run("kubectl", "piton", "ls", "gpt", "-n", ns.name)
