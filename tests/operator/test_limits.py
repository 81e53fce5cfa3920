"""Deadlines, restart limits, retries and queues, on the pure decision function."""

from datetime import timedelta

import pytest

from piton_operator.decide.objects import Pod
from tests.operator.samples import pod_settings
from tests.operator.world import World, checkpoint


def edit(world, **spec):
    world.training_job["spec"] |= spec
    return world.settle()


def preempt(world):
    world.jobs[-1]["spec"]["suspend"] = True
    for pod in world.pods:
        world.delete(pod)
    status = world.settle()
    world.pods.clear()
    return status


def admit(world, running=True):
    world.jobs[-1]["spec"]["suspend"] = False
    pod = world.start_pod(0, running)
    world.settle()
    return pod


def test_trainer_that_crashes_after_each_save_ends_at_the_total_limit():
    world = World(maxTotalRestarts=5)
    for step in range(1, 7):
        world.end(*world.start(), 1, step=step)
        status = world.settle()
    assert (status.phase, status.restarts, world.settle(3600).attempt) == ("Failed", 5, 6)
    assert status.condition("Failed").reason == "TooManyRestarts"


def test_lowering_the_total_limit_does_not_stop_a_running_job():
    world = World()
    world.evict(*world.start())
    world.reap()
    world.start()
    assert edit(world, maxTotalRestarts=0).phase == "Running"


def test_followers_count_towards_the_total_limit():
    world = World(role="Follower", nodes=2, maxTotalRestarts=1)
    for pod, phase in zip(world.start(), ("Running", "Failed"), strict=True):
        world.end(pod, 1)
        assert world.settle().phase == phase


def test_deadline_spans_attempts_and_leaves_out_suspensions_and_the_queue():
    world = World(activeDeadlineSeconds=1000)
    world.start()
    preempt(world)
    world.settle(5000)
    admit(world)
    world.settle(40)
    edit(world, suspend=True)
    world.reap()
    assert world.settle(5000).active_seconds == 100

    edit(world, suspend=False)
    pod = world.start_pod(0)
    world.settle()
    assert world.decide().wake_at == world.now + timedelta(seconds=900)
    assert world.settle(899).phase == "Running"
    assert world.settle(1).condition("Failed").reason == "DeadlineExceeded"
    assert (Pod(pod).deleting, world.jobs, world.settle(3600).attempt) == (True, [], 2)


def test_deadline_ends_a_job_that_is_between_attempts():
    world = World(activeDeadlineSeconds=62)
    world.end(*world.start(), 1)
    assert world.settle().phase == "Restarting"
    assert (world.settle(2).phase, world.settle(3600).attempt) == ("Failed", 1)


def test_deadline_in_the_template_points_to_the_one_in_the_spec():
    world = World()
    [pod] = world.start()
    pod["status"] |= {"phase": "Failed", "reason": "DeadlineExceeded"}
    assert "spec.activeDeadlineSeconds limits the whole job" in world.settle().message


def failed_world():
    world = World(maxRestarts=0, activeDeadlineSeconds=100)
    world.end(*world.start(), 1, step=7)
    assert world.settle().phase == "Failed"
    return world


@pytest.mark.parametrize("change", [{"retry": 1}, {"maxRestarts": 1}, {"logs": {"path": "/l"}}])
def test_edit_runs_a_failed_job_again_once(change):
    world = failed_world()
    world.settle(3600)
    status = edit(world, **change)
    assert (status.attempt, status.failures, status.completion_time) == (2, 0, None)
    assert (status.condition("Failed"), status.last_checkpoint.step) == (None, 7)
    world.start_pod(0)
    assert world.settle(99).phase == "Running"
    assert (world.settle(1).phase, world.settle(3600).attempt) == ("Failed", 2)


def test_other_edits_and_an_upgrade_leave_an_ended_job_alone():
    world = failed_world()
    del world.training_job["status"]["failedSpec"]
    assert world.settle().phase == "Failed"
    assert edit(world, ttlSecondsAfterFinished=9999, suspend=False).phase == "Failed"

    world = World()
    [pod] = world.start()
    assert edit(world, retry=1).condition("Warning") is None
    world.end(pod, 0)
    world.settle()
    assert edit(world, retry=2).phase == "Succeeded"


def test_preemption_by_a_queue_is_a_restart_but_admission_is_not():
    world = World(maxRestarts=0, maxTotalRestarts=2)
    world.settle()
    assert preempt(world).restarts == 0
    for restarts in (1, 2):
        admit(world)
        status = preempt(world)
        assert (status.restarts, status.failures, status.attempt) == (restarts, 0, 1)
        assert (world.settle(600).restarts, status.condition("Warning")) == (restarts, None)
    admit(world)
    assert preempt(world).condition("Failed").reason == "TooManyRestarts"


def test_suspension_during_a_restore_names_the_queues_timeout():
    world = World()
    world.report(*world.start(running=False), phase="Restoring")
    world.settle()
    preempt(world)
    warning = world.settle(600).condition("Warning")
    assert "restored a checkpoint" in warning.message
    assert "waitForPodsReady.timeout" in warning.message


@pytest.mark.parametrize(("role", "expected"), [("Trainer", "checkpoint-370"), ("Follower", None)])
def test_next_attempt_expects_the_checkpoint_that_the_status_showed(role, expected):
    world = World(role=role)
    [first] = world.start()
    assert "expectedCheckpoint" not in pod_settings(first)
    world.report(first, last_checkpoint=checkpoint(370))
    edit(world, suspend=True)
    world.reap()
    edit(world, suspend=False)
    assert pod_settings(*world.start()).get("expectedCheckpoint") == expected
