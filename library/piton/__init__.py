"""Crash-safe checkpoints for training jobs."""

from piton.errors import PitonError
from piton.trainer import resume_from, saving, should_save, wait_until_stored

__all__ = ["PitonError", "resume_from", "saving", "should_save", "wait_until_stored"]
