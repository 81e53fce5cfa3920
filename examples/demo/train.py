"""A small neural network that learns two spirals. It knows nothing of Piton.

Like most trainers, it resumes from the highest-numbered directory without checking it.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

STEPS, SAVE_EVERY = 3000, 300
WRITE_SECONDS = 0.4
"""Stands in for the time that a large model takes to write."""


def spirals(count=1000):
    rng = np.random.default_rng(0)
    labels, turn = rng.integers(2, size=count), rng.uniform(0.5, 9, size=count)
    angle = turn + np.pi * labels
    points = np.stack([turn * np.cos(angle), turn * np.sin(angle)], axis=1) / 4
    return points + rng.normal(0, 0.05, points.shape), labels


def gradients(model, x, y):
    first = np.tanh(x @ model["w1"] + model["b1"])
    second = np.tanh(first @ model["w2"])
    guess = 1 / (1 + np.exp(-second @ model["w3"]))
    error = (guess - y) / len(y)
    back2 = np.outer(error, model["w3"]) * (1 - second**2)
    back1 = back2 @ model["w2"].T * (1 - first**2)
    slopes = {"w1": x.T @ back1, "b1": back1.sum(0), "w2": first.T @ back2, "w3": second.T @ error}
    return slopes, float(np.mean((guess > 0.5) == y))


def save(folder, model, momentum, step):
    folder.mkdir(parents=True)
    np.savez(folder / "model.npz", **model)
    time.sleep(WRITE_SECONDS)
    np.savez(folder / "optimizer.npz", **momentum)
    (folder / "state.json").write_text(json.dumps({"step": step}))


def main(out, should_save=lambda step: step % SAVE_EVERY == 0):
    rng = np.random.default_rng(1)
    shapes = {"w1": (2, 32), "b1": (32,), "w2": (32, 32), "w3": (32,)}
    model = {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    momentum, done = {name: np.zeros(shape) for name, shape in shapes.items()}, 0
    if saves := sorted(out.glob("step-*")):
        model = dict(np.load(saves[-1] / "model.npz"))
        momentum = dict(np.load(saves[-1] / "optimizer.npz"))
        done = json.loads((saves[-1] / "state.json").read_text())["step"]
        print(f"trainer: resumed at step {done}", flush=True)
    x, y = spirals()
    for step in range(done + 1, STEPS + 1):
        batch = np.random.default_rng(step).integers(len(y), size=64)
        slopes, _ = gradients(model, x[batch], y[batch])
        for name, slope in slopes.items():
            momentum[name] = 0.9 * momentum[name] + slope
            model[name] = model[name] - 0.05 * momentum[name]
        if should_save(step):
            print(f"trainer: step {step}, accuracy {gradients(model, x, y)[1]:.0%}", flush=True)
            save(out / f"step-{step:05}", model, momentum, step)
    np.savez(out / "final.npz", **model)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
