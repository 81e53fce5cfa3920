"""Lightning's own command line, with its default logger and its default checkpoints."""

from lightning_parts import Classifier
from pytorch_lightning.cli import LightningCLI

LightningCLI(Classifier)
