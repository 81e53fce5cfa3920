"""Which checkpoints a directory holds, and which of them are complete."""

from piton_sidecar.layouts.evidence import DiskEvidence
from piton_sidecar.layouts.model import Context, Pointer, Survey, Unit
from piton_sidecar.layouts.verdicts import share, survey

__all__ = ["Context", "DiskEvidence", "Pointer", "Survey", "Unit", "share", "survey"]
