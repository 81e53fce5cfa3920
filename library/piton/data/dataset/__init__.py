"""The parts of `piton.data.Dataset`. Only `base` and `dataset` import PyTorch."""
