"""The parts that a sidecar can play."""

from piton_sidecar.runtime.control import Control
from piton_sidecar.runtime.lifecycle import Role
from piton_sidecar.runtime.node_config import NodeConfig


def make_role(config: NodeConfig, control: Control) -> Role:
    # Imported here: a trainer waits for every module that is loaded.
    if config.job.role == "Follower":
        from piton_sidecar.follow import Follower

        return Follower(config, control)
    if config.rank:
        from piton_sidecar.runtime.member import MemberNode

        return MemberNode(config, control)
    from piton_sidecar.runtime.leader import Leader

    return Leader(config, control)
