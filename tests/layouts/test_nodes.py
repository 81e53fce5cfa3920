"""One checkpoint on several nodes' disks."""

import pytest

from piton_sidecar.group.shares import LocalShares
from tests.layouts import orders
from tests.layouts.files import as_json, safetensors, torch
from tests.layouts.scene import Scene


class Nodes:
    def __init__(self, root, count=3):
        self.first, *self.others = (Scene(root / str(rank), nodes=count) for rank in range(count))

    def write(self, rank, files):
        scene = [self.first, *self.others][rank]
        for path, content in files.items():
            scene.write(path, content)
            scene.look()

    def shares(self, name, ranks=(1, 2)):
        found = {}
        for rank in ranks:
            files = LocalShares(self.others[rank - 1].look().tracker, lambda *_: False).of(name)
            found |= {path: stat._replace(node=rank) for path, stat in files.items()}
        return found

    def problems(self, name, ranks=(1, 2)):
        """Node 0 asks for the name, and these ranks answer."""
        self.first.rest(60)
        save, shares = self.first.saves()[name], self.shares(name, ranks)
        assert save.complete, save.problems
        found = self.first.timeline.problems_with_shares(save, save.complete, shares)
        return "; ".join(each.text for each in found)

    def commit(self, name):
        assert not self.problems(name)
        save = self.first.saves()[name]
        self.first.timeline.learn_shares(save.complete, self.shares(name))
        self.first.timeline.mark_stored(save, save.complete, name, head=True)

    def assert_needs_all(self, name):
        for ranks in [(), (1,), (2,)]:
            assert self.problems(name, ranks)
        assert not self.problems(name)


@pytest.fixture
def nodes(tmp_path):
    return Nodes(tmp_path)


@pytest.mark.parametrize("stated", [{}, {"num_processes": 6}], ids=["unknown", "stated"])
def test_the_trainer_waits_for_every_nodes_random_state(nodes, stated):
    for rank in range(6):
        nodes.write(rank // 2, {f"checkpoint-1/rng_state_{rank}.pth": torch(1)})
    files = {
        "checkpoint-1/model.safetensors": safetensors(1),
        "checkpoint-1/training_args.bin": torch(1, state=stated),
        "checkpoint-1/trainer_state.json": as_json(global_step=1),
    }
    nodes.write(0, files)
    nodes.assert_needs_all("checkpoint-1")


def test_dcp_waits_for_the_shards_that_its_metadata_lists(nodes):
    shards = [f"__{rank}_0.distcp" for rank in range(3)]
    for rank, shard in enumerate(shards):
        nodes.write(rank, {f"step_1/{shard}": torch(1)})
    assert not nodes.first.saves()["step_1"].complete
    nodes.write(0, {"step_1/.metadata": orders.pickled(1, shards=shards)})
    nodes.assert_needs_all("step_1")


@pytest.mark.parametrize(
    "path", ["step_{n}/rank{rank}.pt", "rank{rank}/ckpt_{n}.pt", "r{rank}_step{n}.pt"]
)
def test_an_unknown_layout_learns_the_shares_from_a_first_save_that_was_left_behind(nodes, path):
    def name(n):
        return path.format(n=n, rank=0).removesuffix("/rank0.pt")

    for rank in range(3):
        nodes.write(rank, {path.format(n=1, rank=rank): torch(1)})
    assert "must begin the next one" in nodes.problems(name(1))
    nodes.write(0, {path.format(n=2, rank=0): b""})
    assert {stat.node for stat in nodes.shares(name(1)).values()} == {1, 2}
    nodes.commit(name(1))
    for rank in range(3):
        nodes.write(rank, {path.format(n=2, rank=rank): torch(2)})
    nodes.assert_needs_all(name(2))


def test_a_late_node_is_awaited_though_node_0_has_moved_on(nodes):
    for rank in range(3):
        nodes.write(rank, {f"step_1/rank{rank}.pt": torch(1)})
    nodes.write(0, {"step_2/rank0.pt": torch(2)})
    nodes.commit("step_1")
    nodes.write(0, {"step_3/rank0.pt": torch(3)})
    assert "lacks the usual files of node 1" in nodes.problems("step_2")


def test_a_job_in_which_only_node_0_writes_commits(nodes):
    for step in (1, 2):
        nodes.first.save({"model.pt": torch(step), "optimizer.pt": torch(step)})
    assert not nodes.problems(".")


def test_predictions_with_the_saves_number_are_no_share(nodes):
    nodes.write(1, {"ckpt_5_rank1.pt": torch(5), "preds/epoch_5.pt": torch(5)})
    assert nodes.shares("ckpt_5_rank0.pt").keys() == {"ckpt_5_rank1.pt"}


def test_another_number_of_nodes_is_not_held_to_the_old_shape(nodes, tmp_path):
    for rank in range(3):
        nodes.write(rank, {f"step_1/rank{rank}.pt": torch(1)})
    nodes.write(0, {"step_2/rank0.pt": b""})
    nodes.commit("step_1")
    alone = Scene(tmp_path / "alone", history=nodes.first.timeline.history)
    assert alone.save({"step_2/rank0.pt": torch(2)}).step == 2
