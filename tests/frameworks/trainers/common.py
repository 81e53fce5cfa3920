"""How a test trainer reports to its test. It plays no part in saving or resuming."""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

DIRECTORY = Path(sys.argv[1])
_REPORT = Path(sys.argv[2])
STEPS = int(sys.argv[3])
_PACE = float(sys.argv[4])


def _say(**fields):
    with _REPORT.open("a") as report:
        report.write(json.dumps(fields) + "\n")


def begin_step(step):
    """`step` steps have been done so far."""
    _say(step=int(step))
    time.sleep(_PACE)


def finish(arrays):
    _say(weights=hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest())


def finish_torch(model):
    finish(tensor.numpy() for tensor in model.state_dict().values())


def torch_model():
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 512), torch.nn.Linear(512, 512), torch.nn.Linear(512, 1)]
    model = torch.nn.Sequential(layers[0], torch.nn.Tanh(), *layers[1:])
    return model, torch.optim.Adam(model.parameters())


def batch(step):
    import numpy as np

    inputs = np.random.default_rng(step).normal(size=(8, 16)).astype("float32")
    return inputs, inputs.sum(axis=1, keepdims=True)


def torch_loss(model, step):
    import torch

    inputs, targets = map(torch.from_numpy, batch(step))
    return (model(inputs) - targets).square().mean()


def torch_step(model, optimizer, step):
    begin_step(step)
    optimizer.zero_grad()
    torch_loss(model, step).backward()
    optimizer.step()


_say(pid=os.getpid())
