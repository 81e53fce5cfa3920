"""Mirrors a directory of samples or logs, in the layout that `piton.run.streams` reads."""

from piton_sidecar.mirror.mirror import Mirror

__all__ = ["Mirror"]
