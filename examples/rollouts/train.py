"""Saves a policy, waits for the workers' episodes with it, improves it, and repeats."""

import argparse
import json
import os
import time
from pathlib import Path

import cartpole
import numpy as np

import piton
from piton.data import ExperienceFollower

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", help="the run, whose samples are the workers' experience")
parser.add_argument("--updates", type=int, default=12)
parser.add_argument("--batches", type=int, default=2, help="how many each update waits for")
options = parser.parse_args()
experience = ExperienceFollower(options.url)


def save(weights, version):
    folder = Path(os.environ["PITON_CHECKPOINT_DIR"], f"policy-{version}")
    folder.mkdir()
    cartpole.save_policy(folder, weights, version)
    (folder / "experience.json").write_text(json.dumps(experience.state_dict()))
    (folder / "DONE").touch()


def collect(version):
    batches = []
    while len(batches) < options.batches:
        time.sleep(0.2)
        batches += [batch for batch in experience.poll() if batch["version"][0] == version]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


if folder := piton.resume_from():
    weights, first = cartpole.load_policy(folder)
    experience.load_state_dict(json.loads((folder / "experience.json").read_text()))
    print(f"resumed from policy {first}", flush=True)
else:
    weights, first = np.zeros(4), 0
    save(weights, first)

for version in range(first, options.updates):
    steps = collect(version)
    print(f"policy {version}: reward {steps['returns'][steps['t'] == 0].mean():.0f}", flush=True)
    weights = cartpole.improve(weights, steps)
    save(weights, version + 1)
