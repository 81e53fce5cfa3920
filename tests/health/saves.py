"""Saves with real float tensors."""

import json
from math import nan

import numpy as np
from safetensors.numpy import save as safetensors

from tests.support.runs import piton, trainer_files, write


def save(root, step, value=1.0, *, loss=None, **tensors):
    """As Hugging Face's Trainer does, with `value` in one element of one tensor."""
    weight = np.full(64, step, "f4")
    weight[17] = value
    model = safetensors({"head.weight": weight, "head.bias": np.ones(4096, "f4"), **tensors})
    files = trainer_files(step, loss=loss) | {"model.safetensors": model}
    return write(root / f"checkpoint-{step}", files)


def train(run, good=(), bad=()):
    for step in (*good, *bad):
        save(run.directory, step, nan if step in bad else 1.0)
        run.stores(f"checkpoint-{step}")
    return run


def listed(url):
    return {each["step"]: each for each in json.loads(piton("ls", url, "--json").stdout)}
