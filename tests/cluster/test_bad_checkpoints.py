"""A job gets past a checkpoint that is whole, but bad, within the default maxRestarts."""

import json

import pytest

from tests.cluster.harness.shell import run
from tests.cluster.trainers import toy

pytestmark = pytest.mark.slow


def test_a_checkpoint_that_crashes_the_trainer_is_passed_over_and_the_cost_is_told(ns):
    script = """
        import piton
        step = resume()
        for later in {0: [10, 20], 10: [30], 20: []}[step]:
            save(later)
            piton.wait_until_stored()
        time.sleep(1)
        sys.exit(step != 10)
    """
    ns.apply(ns.job("gpt", toy(script)))
    status = ns.wait_for_phase("gpt", "Succeeded", timeout=600)
    assert status["lastCheckpoint"]["step"] == 30
    endpoint = ns.cluster.aws_environment["AWS_ENDPOINT_URL"]
    plugin = ("kubectl", "piton", "-n", ns.name, "--endpoint", endpoint)
    report = json.loads(run(*plugin, "report", "gpt", "--json"))
    told = [(each["restoredStep"], each["ending"]) for each in report["attempts"]]
    assert told == [(None, "failed"), (20, "failed"), (20, "failed"), (10, "finished")]
    assert status["totals"]["lostSeconds"] == pytest.approx(report["lostSeconds"], abs=1)
    assert report["lostSeconds"] >= 3
    run(*plugin, "rm", "gpt", "--yes")
    assert ns.keys("gpt/") == []


def test_a_job_that_turns_unhealthy_twice_fails_with_the_reason(ns):
    script = """
        import numpy, piton
        step = resume()
        for later, value in [(10, 1.0), (20, numpy.nan)][bool(step):]:
            folder = CHECKPOINTS / f"checkpoint-{later}"
            save(later, before_marker=lambda: numpy.savez(folder / "ema.npz", w=[value] * 999))
            piton.wait_until_stored()
        sys.exit(1)
    """
    ns.apply(ns.job("gpt", toy(script)))
    status = ns.wait_for_phase("gpt", "Failed", timeout=600)
    assert (status["attempt"], status["lastAttempt"]["reason"]) == (3, "UnhealthyAgain")
    assert "NaN in w of checkpoint-20/ema.npz" in status["message"]
