"""One checkpoint on several nodes' disks."""

from itertools import combinations

import pytest

from piton_sidecar.layouts import share
from tests.layouts import orders
from tests.layouts.files import as_json, safetensors, torch
from tests.layouts.scene import Scene


class Nodes:
    def __init__(self, root, count=3):
        self.first, *self.others = (Scene(root / str(rank), nodes=count) for rank in range(count))

    def write(self, rank, files):
        for path, content in files.items():
            [self.first, *self.others][rank].write(path, content)

    def gather(self, name, ranks=(1, 2)):
        """Node 0 announces the name, and these ranks answer."""
        self.first.remote = {}
        unit = self.first.look()[name]
        assert unit.lacks_only_shares or not unit.problems, unit.problems
        for rank in ranks:
            tree = self.others[rank - 1].tree()
            paths = share(tree, self.first.layout, self.first.found.layout, name)
            self.first.remote |= {path: tree[path]._replace(node=rank) for path in paths}
        self.first.rest(60)
        return self.first.look()[name]

    def assert_needs_all(self, name):
        for ranks in [(), *combinations((1, 2), 1)]:
            assert self.gather(name, ranks).problems
        assert not self.gather(name).problems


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
    assert not nodes.first.look()["step_1"].lacks_only_shares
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
    nodes.first.rest(60)
    assert "must move on" in nodes.first.why_not(name(1))
    nodes.write(0, {path.format(n=2, rank=0): b""})
    assert len({nodes.first.tree()[p].node for p in nodes.gather(name(1)).paths}) == 3
    nodes.first.commit()
    for rank in range(3):
        nodes.write(rank, {path.format(n=2, rank=rank): torch(2)})
    nodes.assert_needs_all(name(2))


def test_a_late_node_is_awaited_though_node_0_has_moved_on(nodes):
    for rank in range(3):
        nodes.write(rank, {f"step_1/rank{rank}.pt": torch(1)})
    for n in (2, 3):
        nodes.write(0, {f"step_{n}/rank0.pt": torch(n)})
        if n == 2:
            nodes.gather("step_1")
            assert nodes.first.commit().name == "step_1"
    assert nodes.gather("step_2").problems


def test_a_job_in_which_only_node_0_writes_commits(nodes):
    scene = nodes.first
    for step in (1, 2):
        unit = scene.save({"model.pt": torch(step), "optimizer.pt": torch(step)})
    assert unit.step == 2
    assert not nodes.gather(".").problems


def test_another_number_of_nodes_is_not_held_to_the_old_shape(nodes):
    for rank in range(3):
        nodes.write(rank, {f"step_1/rank{rank}.pt": torch(1)})
    nodes.write(0, {"step_2/rank0.pt": b""})
    nodes.gather("step_1")
    nodes.first.commit()
    nodes.first.nodes, nodes.first.remote = 1, {}
    assert nodes.first.save({"step_2/rank0.pt": torch(2)}).step == 2
