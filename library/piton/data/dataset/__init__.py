"""The parts of `piton.data.Dataset`. Only `torch_base` and `dataset` import PyTorch."""
