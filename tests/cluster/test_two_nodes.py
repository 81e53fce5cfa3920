"""Two pods with separate disks, under a bare `torchrun` over gloo."""

import pytest

from tests.cluster.trainers import final_weights, torch_job


@pytest.mark.parametrize(
    ("script", "name", "victim"),
    [
        ("/trainers/sharded.py", "step-{}", 1),
        pytest.param(
            "/app/train.py --steps 40 --save-steps 10", "checkpoint-{}", 0, marks=pytest.mark.slow
        ),
    ],
    ids=["dcp", "trainer"],
)
def test_pod_killed_in_a_save_ends_with_the_same_weights(ns, script, name, victim):
    ns.apply(
        torch_job(ns, "calm", f"torchrun {script}", nodes=2),
        torch_job(ns, "rough", f"torchrun /trainers/stall.py {script}", nodes=2),
    )
    ns.wait_for_log("rough", "stalled in a save")
    ns.wait(lambda: name.format(20) in ns.stored("rough"))
    first = sorted(ns.pods("rough"))
    assert ns.exec(first[0], f"ls /checkpoints/{name.format(30)}")
    ns.force_delete(first[victim])

    assert final_weights(ns, "rough") == final_weights(ns, "calm")
    second = set(ns.pods("rough")) - set(first)
    assert len(second) == 2
    for pod in second:
        assert f"starting from /checkpoints/{name.format(20)}" in ns.logs(pod)
    status = ns.status("rough")
    assert (status["restarts"], status["failures"]) == (1, 0)
    assert ns.stored("rough")[-1] == name.format(40)
