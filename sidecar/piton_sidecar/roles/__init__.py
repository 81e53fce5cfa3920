"""The parts that a sidecar can play."""

from piton_sidecar.engine.control import Control
from piton_sidecar.engine.site import Role, Site


def make_role(site: Site, control: Control) -> Role:
    # Imported here: a trainer waits for every module that is loaded.
    if site.job.role == "Follower":
        from piton_sidecar.follow import Follower

        return Follower(site, control)
    if site.rank:
        from piton_sidecar.roles.member import Member

        return Member(site, control)
    from piton_sidecar.roles.leader import Leader

    return Leader(site, control)
