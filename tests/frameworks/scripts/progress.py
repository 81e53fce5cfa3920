"""How a script shows its test where it is, and toy data. It has no part in saving or resuming."""

import time

EPOCHS = 8
BEST = 1
"""The epoch with the best score. It is an early one, so a resumed run must get it back."""


def begin(epoch, seconds=1):
    """`epoch` epochs are done."""
    print(f"\nepoch {int(epoch)} begins", flush=True)
    time.sleep(seconds)


def score(epoch):
    return 1 / (2 + abs(epoch - BEST))


def arrays():
    import numpy as np

    inputs = np.random.default_rng(0).normal(size=(32, 16)).astype("float32")
    return inputs, (inputs.sum(axis=1) > 0).astype("int64")


def loader():
    import torch

    data = torch.utils.data.TensorDataset(*map(torch.from_numpy, arrays()))
    return torch.utils.data.DataLoader(data, batch_size=16)


def network():
    from torch import nn

    return nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 2))
