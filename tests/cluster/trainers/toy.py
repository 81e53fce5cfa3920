"""The start of each small trainer's source. It saves as Hugging Face's Trainer does."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import xxhash

CHECKPOINTS = Path("/checkpoints")
SAMPLES = Path("/samples")
MIB = 1 << 20

# PID 1 ignores a signal for which it has no handler.
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))


def write_weights(path, size):
    """A private safetensors file, no two blocks of which are alike. Returns its digest."""
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    header = len(header).to_bytes(8, "little") + header
    noise, total = os.urandom(MIB), xxhash.xxh3_128(header)
    path.parent.mkdir(exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(header)
        for offset in range(0, size, MIB):
            block = (offset.to_bytes(8) + noise[8:])[: size - offset]
            file.write(block)
            total.update(block)
    return total.hexdigest()


def save(step, size=1024, before_marker=lambda: None):
    folder = CHECKPOINTS / f"checkpoint-{step}"
    digest = write_weights(folder / "model.safetensors", size)
    before_marker()
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "digest": digest}))
    print(f"saved {step}.")


def resume():
    """The highest step on disk, or 0. Like Trainer, it fails on a torn checkpoint."""
    step = max((int(path.name[11:]) for path in CHECKPOINTS.glob("checkpoint-*")), default=0)
    if step:
        folder, total = CHECKPOINTS / f"checkpoint-{step}", xxhash.xxh3_128()
        with (folder / "model.safetensors").open("rb") as file:
            while block := file.read(MIB):
                total.update(block)
        state = json.loads((folder / "trainer_state.json").read_text())
        assert state["digest"] == total.hexdigest(), "the weights are not those that were saved"
    print(f"resumed {step}.")
    return step


def pause(name):
    """Until the test calls `release`."""
    print(f"paused at {name}.")
    while not Path("/tmp", name).exists():
        time.sleep(0.1)
