"""Health is judged by change, and retention keeps what is good."""

from datetime import UTC, datetime

import pytest

from piton.config import Keep
from piton.run import Checkpoint, FileRecord
from piton.run.choice import rolled_back
from piton.run.retention import retained
from piton.transfer.content import Content, Findings
from piton_sidecar.commit.health import assessed


def checkpoint(step, **marks):
    name = f"000001-{step:06}-c"
    manifest = f"manifests/{name}/{'0' * 32}.json"
    time = datetime.fromtimestamp(step, UTC)
    return Checkpoint(id=name, name="c", manifest=manifest, bytes=1, time=time, step=step, **marks)


def judged(listed, step, saves):
    def files_of(each):
        content = Content(1, 1, ("0",), saves[each.step])
        return {"model.pt": FileRecord("model.pt", "file", 0o644, 0, "key", content)}

    return assessed(listed, checkpoint(step).id, files_of, lambda _, name: name, fall_back=True)


FINITE = Findings(9)


@pytest.mark.parametrize(
    ("saves", "expected"),
    [
        ([FINITE, Findings(9, ("w",)), Findings(9, ("w",)), FINITE], [True, False, False, True]),
        ([FINITE, Findings(9, (), ("w",))], [True, False]),
        ([Findings(9, (), ("attn.bias",))] * 2, [True, True]),
        ([Findings(9, (), ("attn.bias",)), Findings(9, ("attn.bias",))], [True, False]),
        ([FINITE, Findings(10, (), ("cache",)), Findings(10, (), ("cache",))], [True] * 3),
        ([FINITE, Findings(9, ("val_score",), ("best_loss", "grad_norm"))], [True, True]),
        ([FINITE, Findings(9, ("mask_head.weight",))], [True, False]),
        ([Findings(9, ("spare",))] * 2 + [Findings(9, ("spare", "w"))], [None, None, False]),
        ([Findings(9, ("fc.weight",))] * 2, [False, False]),
        ([Findings(1, ("w",))], [False]),
        ([None, Findings(9, (), ("w",)), None, Findings(0)], [None, True, None, None]),
    ],
)
@pytest.mark.parametrize("newest_first", [False, True])
def test_health_is_judged_by_change_in_whichever_order_saves_are_stored(
    saves, expected, newest_first
):
    listed = []
    for step in sorted(range(len(saves)), reverse=newest_first):
        listed = judged(sorted([*listed, checkpoint(step)], key=lambda c: c.step), step, saves)
    assert [each.healthy for each in listed] == expected
    assert [bool(each.passed_over) for each in listed] == [each is False for each in expected]


def test_a_rollback_to_an_unhealthy_checkpoint_makes_it_the_measure_of_later_ones():
    saves = [FINITE, *[Findings(9, (), ("w",))] * 2]
    listed = judged([checkpoint(0, healthy=True), checkpoint(1)], 1, saves)
    listed = judged([*rolled_back(listed, listed[1]), checkpoint(2)], 2, saves)
    assert [(each.healthy, each.passed_over) for each in listed[1:]] == [
        (False, None),
        (True, None),
    ]


@pytest.mark.parametrize(
    ("good", "later"),
    [
        ({"healthy": True}, {"healthy": False, "passed_over": "unhealthy"}),
        ({"healthy": True}, {"healthy": False}),
        ({}, {"healthy": False}),
        ({"healthy": True}, {}),
        ({"metrics": {"eval_loss": 1.0}}, {"nan_loss": True}),
    ],
)
def test_retention_keeps_the_last_good_checkpoint_and_prunes_the_rest_as_usual(good, later):
    listed = ()
    for step in range(1, 8):
        listed = retained([*listed, checkpoint(step, **good if step < 3 else later)], Keep(last=2))
    assert [each.step for each in listed] == [2, 6, 7]
