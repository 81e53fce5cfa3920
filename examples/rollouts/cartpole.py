"""Balancing a pole on a cart, and a linear policy that learns to."""

import json
import zlib

import numpy as np

MAX_STEPS = 200


def chance_of_right(weights, observations):
    return 1 / (1 + np.exp(-observations @ weights))


def move(state, right):
    """The classic dynamics, for many carts at once, in steps of 20 ms."""
    _, speed, angle, spin = state.T
    push = (np.where(right, 10.0, -10.0) + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (2 / 3 - np.cos(angle) ** 2 / 22)
    return state + 0.02 * np.stack([speed, push - turn * np.cos(angle) / 22, spin, turn], axis=1)


def play(weights, episodes, random):
    """One row for each step. The reward is 1 for every step that the pole stays up."""
    state, up = random.uniform(-0.05, 0.05, (episodes, 4)), np.ones(episodes, bool)
    steps = []
    for _ in range(MAX_STEPS):
        right = random.random(episodes) < chance_of_right(weights, state)
        steps.append((state, right, up))
        state = np.where(up[:, None], move(state, right), state)
        up = up & (abs(state[:, 0]) < 2.4) & (abs(state[:, 2]) < 0.21)
    observations, actions, counted = map(np.array, zip(*steps, strict=True))
    time = np.nonzero(counted)[0]
    return {
        "obs": observations[counted].astype(np.float32),
        "actions": actions[counted].astype(int),
        "t": time,
        "returns": np.broadcast_to(counted.sum(axis=0), counted.shape)[counted] - time,
    }


def improve(weights, steps):
    """One step along the natural policy gradient, of a fixed size in KL divergence."""
    observations, time, returns = steps["obs"], steps["t"], steps["returns"]
    advantage = returns - (np.bincount(time, returns) / np.bincount(time))[time]
    scores = (steps["actions"] - chance_of_right(weights, observations))[:, None] * observations
    gradient = scores.T @ advantage / len(time)
    fisher = scores.T @ scores / len(time) + 1e-5 * np.eye(4)
    direction = np.linalg.solve(fisher, gradient)
    return weights + direction * np.sqrt(0.1 / (gradient @ direction + 1e-9))


def save_policy(folder, weights, version):
    np.save(folder / "weights.npy", weights)
    facts = {"version": version, "crc": zlib.crc32(weights.tobytes())}
    (folder / "policy.json").write_text(json.dumps(facts))


def load_policy(folder):
    """The checksum ties the two files together, to show that they are never from two saves."""
    weights, facts = (
        np.load(folder / "weights.npy"),
        json.loads((folder / "policy.json").read_text()),
    )
    if zlib.crc32(weights.tobytes()) != facts["crc"]:
        raise ValueError(f"{folder} mixes two checkpoints")
    return weights, facts["version"]
