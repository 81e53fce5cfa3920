"""What a follower tells its command about the trainer."""

import pytest

from piton.errors import UnavailableError
from piton_sidecar.follow.tracker import DOUBT_SECONDS
from tests.follow.rig import Trainer


def test_markers_follow_the_life_of_a_run(bucket, watch):
    follower = watch().poll()
    assert (follower.markers(), follower.state()) == (set(), "absent")
    trainer = Trainer(bucket)
    assert (follower.poll().markers(), follower.state()) == ({".ready"}, "alive")
    trainer.writer.release()
    assert (follower.poll().markers(), follower.state()) == ({".ready"}, "released")
    Trainer(bucket).writer.release(finished=True)
    assert (follower.poll().markers(), follower.state()) == ({".ready", ".finished"}, "finished")


def test_finished_waits_for_the_last_checkpoint(trainer, watch, spy):
    trainer.save(1)
    follower = watch().poll()
    trainer.save(2)
    trainer.writer.release(finished=True)

    def fail(method, key):
        if method == "open":
            raise UnavailableError("down")

    spy.before = fail
    with pytest.raises(UnavailableError):
        follower.poll()
    assert ".finished" not in follower.markers()
    spy.before = lambda method, key: None
    assert (".finished" in follower.poll().markers(), follower.files()["weights"]) == (True, b"w2")


def test_a_slow_trainer_is_told_from_a_dead_one(trainer, watch):
    follower = watch()
    for _ in range(20):
        trainer.writer.beat()
        assert follower.poll(5).state() == "alive"
    assert (follower.poll(45).state(), follower.status.read().writer) == ("silent", "silent")
    assert "silent" in follower.warnings()
    trainer.writer.beat()
    assert (follower.poll(7).state(), follower.warnings()) == ("alive", "")


def test_an_outage_does_not_make_the_trainer_look_dead(trainer, watch, spy):
    follower = watch().poll()

    def fail(method, key):
        raise UnavailableError("down")

    spy.before = fail
    with pytest.raises(UnavailableError):
        follower.poll()
    follower.now += 1000
    spy.before = lambda method, key: None
    assert follower.poll().state() == "alive"


def test_an_old_finish_is_doubted_while_the_run_may_resume(trainer, watch, bucket):
    trainer.save(1)
    trainer.writer.release(finished=True)
    assert ".finished" in watch().poll(DOUBT_SECONDS).markers()
    follower = watch().poll(DOUBT_SECONDS / 2)
    assert (follower.markers(), follower.files()["weights"]) == ({".ready"}, b"w1")
    resumed = Trainer(bucket)
    assert follower.poll(2 * DOUBT_SECONDS).markers() == {".ready"}
    resumed.writer.release(finished=True)
    assert ".finished" in follower.poll().markers()


def test_finished_is_withdrawn_when_the_run_resumes(trainer, watch, bucket):
    follower = watch().poll()
    trainer.writer.release(finished=True)
    assert ".finished" in follower.poll().markers()
    Trainer(bucket)
    assert (".finished" in follower.poll().markers(), follower.tracker.finished_at) == (False, None)


@pytest.mark.parametrize("state", ["absent", "alive", "silent", "finished"])
def test_an_idle_follower_makes_at_most_one_request_a_second(bucket, watch, spy, state):
    if state != "absent":
        trainer = Trainer(bucket, lease=1 if state == "silent" else 9999)
        trainer.save(1)
        if state == "finished":
            trainer.writer.release(finished=True)
    follower = watch().poll()
    spy.calls.clear()
    assert follower.poll(600).state() == state
    assert spy.calls.total() <= 600
