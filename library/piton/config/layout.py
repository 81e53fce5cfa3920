"""How to tell that a checkpoint is complete."""

from piton.config.base import Settings


class Layout(Settings):
    """How checkpoints are arranged on disk, and when one is complete."""

    preset: str = "auto"
    """A known framework's layout. auto recognises it from the files."""
