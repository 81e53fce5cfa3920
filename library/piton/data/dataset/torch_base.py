"""PyTorch's dataset classes where it is installed, since its loaders test for them."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["IterableDataset", "MapDataset"]

if not TYPE_CHECKING and find_spec("torch"):
    from torch.utils.data import Dataset as MapDataset
    from torch.utils.data import IterableDataset
else:

    class MapDataset:
        pass

    class IterableDataset:
        pass
