"""Training data in a bucket: datasets to read, and samples and experience to write."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from piton.data.batches import Batch as Batch
    from piton.data.batches import MultiAgentBatch as MultiAgentBatch
    from piton.data.dataset.dataset import Dataset as Dataset
    from piton.data.dataset.index import write_index as write_index
    from piton.data.experience_reader import ExperienceFollower as ExperienceFollower
    from piton.data.experience_reader import ExperienceReader as ExperienceReader
    from piton.data.experience_writer import ExperienceWriter as ExperienceWriter
    from piton.data.object_writer import write_object as write_object
    from piton.data.sample_writer import SampleWriter as SampleWriter

# Loaded on first use, since `Dataset` imports PyTorch and the other exports must not.
_MODULES = {
    "write_object": "object_writer",
    "SampleWriter": "sample_writer",
    "ExperienceWriter": "experience_writer",
    "ExperienceReader": "experience_reader",
    "ExperienceFollower": "experience_reader",
    "MultiAgentBatch": "batches",
    "Batch": "batches",
    "Dataset": "dataset.dataset",
    "write_index": "dataset.index",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
