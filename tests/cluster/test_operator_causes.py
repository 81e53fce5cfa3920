"""Whatever keeps a job from starting shows in `kubectl describe`."""

import pytest


def test_each_obstacle_is_named(ns):
    def needing(resources):
        return ns.template("", container={"resources": resources})

    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpus"}}
    ns.apply(quota | {"spec": {"hard": {"requests.nvidia.com/gpu": 3}}})
    ns.wait(lambda: ns.get("resourcequotas", "gpus")["status"].get("used"))
    ns.kubectl("label", "namespace", ns.name, "pod-security.kubernetes.io/enforce=baseline")
    absent = {"image": "localhost/absent:1", "imagePullPolicy": "Never"}
    obstacles = {
        "secret": (
            {"storage": ns.storage("secret", credentialsSecretRef={"name": "absent"})},
            'secret "absent" not found',
        ),
        "image": ({"template": ns.template("", container=absent)}, "localhost/absent:1"),
        "quota": ({"template": needing({"limits": {"nvidia.com/gpu": 4}})}, "exceeded quota: gpus"),
        "quota-for-all": (
            {"template": needing({"limits": {"nvidia.com/gpu": 2}}), "nodes": 2},
            "exceeded quota: gpus",
        ),
        "security": ({"template": ns.template("", hostPID=True)}, "violates PodSecurity"),
        "room": ({"template": needing({"requests": {"cpu": 1000}})}, "Insufficient cpu"),
        "memory": ({"sidecar": {"resources": {"limits": {"memory": "16Mi"}}}}, "out of memory"),
    }
    ns.apply(*(ns.job(name, **spec) for name, (spec, _) in obstacles.items()))
    for name, (_, cause) in obstacles.items():
        ns.wait(lambda name=name, cause=cause: cause in ns.problem(name))
        assert cause in ns.describe(name)
        assert ns.status(name)["failures"] == 0


@pytest.mark.slow
def test_corrected_secret_name_takes_effect(ns):
    wrong = ns.storage("typo", credentialsSecretRef={"name": "s4"})
    ns.apply(ns.job("typo", storage=wrong, maxRestarts=0))
    ns.wait(lambda: 'secret "s4" not found' in ns.problem("typo"))
    ns.apply(ns.job("typo", maxRestarts=0))
    status = ns.wait_for_phase("typo", "Succeeded")
    assert (status["attempt"], status["restarts"], status["failures"]) == (2, 0, 0)
