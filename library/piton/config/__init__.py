"""Settings of a run, shared by the command line, the sidecar and the TrainingJob."""

from piton.config.base import Settings, explain
from piton.config.checkpoints import Best, Checkpoints, InitFrom, Keep, Location
from piton.config.job import Input, Job, Logs, Samples
from piton.config.layout import Layout
from piton.config.storage import Storage

__all__ = [
    "Best",
    "Checkpoints",
    "InitFrom",
    "Input",
    "Job",
    "Keep",
    "Layout",
    "Location",
    "Logs",
    "Samples",
    "Settings",
    "Storage",
    "explain",
]
