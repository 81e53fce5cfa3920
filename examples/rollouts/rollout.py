"""Plays a batch of episodes with each policy that arrives, until the run has finished."""

import os
import time
from pathlib import Path

import cartpole
import numpy as np

from piton.data import ExperienceWriter

EPISODES = 100

state = Path(os.environ["PITON_STATE_DIR"])
random, played = np.random.default_rng(), None

with ExperienceWriter() as writer:
    while not (state / ".finished").exists():
        # Resolved once, so that both files come from one checkpoint even if the link moves on.
        folder = (state / "current").resolve()
        if folder == played:
            time.sleep(0.05)
            continue
        try:
            weights, version = cartpole.load_policy(folder)
        except FileNotFoundError:  # Two newer ones have arrived meanwhile.
            continue
        steps = cartpole.play(weights, EPISODES, random)
        writer.write({**steps, "version": np.full(len(steps["t"]), version)})
        print(f"played policy {version}", flush=True)
        played = folder
