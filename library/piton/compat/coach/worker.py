"""What Coach's rollout worker waits with. As there, `timeout` counts tries 10 seconds apart."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from piton.coach_protocol import local_pointers
from piton.coach_protocol.records import FINISHED, READY
from piton.compat.coach import waiting
from piton.compat.coach.store import S3DataStore


def wait_for_checkpoint(checkpoint_dir: str, data_store: Any = None, timeout: float = 10) -> None:
    directory = Path(os.path.abspath(checkpoint_dir))
    _wait(
        lambda: local_pointers.current(directory) is not None, data_store, timeout, "a checkpoint"
    )


def wait_for_trainer_ready(
    checkpoint_dir: str, data_store: Any = None, timeout: float = 10
) -> None:
    _wait(Path(checkpoint_dir, READY).exists, data_store, timeout, f"the trainer's {READY}")


def should_stop(checkpoint_dir: str) -> bool:
    return Path(checkpoint_dir, FINISHED).exists()


def _wait(done: Callable[[], bool], data_store: Any, tries: float, goal: str) -> None:
    def attempt() -> bool:
        if data_store:
            data_store.load_from_store()
        return done()

    seconds = tries * waiting.TRY_SECONDS
    if isinstance(data_store, S3DataStore):
        data_store._load_until(done, seconds, goal)
    else:
        waiting.wait(attempt, seconds, goal, lambda: "it is not in the checkpoint directory")
