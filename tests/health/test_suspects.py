"""A checkpoint from which the trainer keeps failing is passed over, once."""

import signal
from datetime import UTC, datetime, timedelta

import pytest

from piton.run.entry import Attempt
from piton.run.fallback import past_suspect
from tests.health.saves import save, train
from tests.health.test_judging import checkpoint
from tests.support.runs import piton, stored

START = datetime(2026, 1, 1, tzinfo=UTC)
CRASH = {"ending": "failed", "ended": START + timedelta(minutes=1)}
SLOW_CRASH = {"ending": "failed", "ended": START + timedelta(minutes=11)}
PREEMPTED, VANISHED = CRASH | {"ending": "stopped"}, CRASH | {"ending": "vanished"}


@pytest.mark.parametrize(
    ("count", "endings", "expected"),
    [
        (3, [CRASH] * 7, [3, 2, 3, 3, 3, 3, 3]),
        (1, [CRASH] * 3, [1, 1, 1]),
        (3, [PREEMPTED, VANISHED, SLOW_CRASH, CRASH | {"saves": 1}] * 2, [3] * 8),
        (3, [CRASH, PREEMPTED, CRASH, PREEMPTED, CRASH], [3, 3, 2, 2, 3]),
    ],
)
def test_the_step_of_each_next_start(count, endings, expected):
    listed, steps = [checkpoint(step) for step in range(1, count + 1)], []
    for ending in endings:
        times = dict.fromkeys(("began", "restoring", "running"), START)
        last = Attempt(number=1, holder="", restored=listed[-1].id, **times, **ending)
        listed = past_suspect(listed, last).checkpoints
        steps.append(listed[-1].step)
    assert steps == expected
    assert len(listed) == count


def test_the_one_before_is_tried_on_the_same_disk_and_the_run_goes_on_from_it(launch, url, out):
    for step in (1, 2):
        save(out, step)
    piton("push", out, url)
    launch(url, out).started().exit(1).ends(1)
    launch(url, out).started().signal(signal.SIGTERM).ends(143)
    assert launch(url, out).started().exit(1).ends(1).resume["step"] == 2
    run = launch(url, out).started()
    assert run.resume["step"] == 1
    assert "checkpoint-2 is suspect" in run.log
    assert not (out / "checkpoint-2").exists()
    train(run, [3]).exit(1).ends(1)
    assert launch(url).started().resume["step"] == 3
    assert sorted(stored(url)) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
