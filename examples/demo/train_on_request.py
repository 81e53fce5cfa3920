"""The same network, saved only when Piton asks. Trainer and Lightning need not even this."""

import os
import time
from pathlib import Path

from train import main

import piton

STEP_SECONDS = 0.001
"""Stands in for the time that a large model takes for a step."""


def should_save(step):
    time.sleep(STEP_SECONDS)
    if step % 1000 == 0:
        print(f"trainer: at step {step}, with no periodic saves", flush=True)
    return piton.should_save()


main(Path(os.environ["PITON_CHECKPOINT_DIR"]), should_save)
