"""Followers receive each checkpoint of a run, and take no lock."""

from piton_sidecar.follow.role import Follower

__all__ = ["Follower"]
