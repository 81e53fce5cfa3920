"""A trainer that only saves, in the order and the formats of Hugging Face's Trainer.

    _saver.py DIRECTORY MIB SECONDS

It keeps two checkpoints, and prints the step of each save that it has finished.
"""

import itertools
import json
import random
import shutil
import struct
import sys
import time
import zipfile
from pathlib import Path

MIB = 1 << 20


def blocks(step, count):
    """Different in each save, so that no tool can skip any of it."""
    block = random.Random(step).randbytes(MIB)
    return (struct.pack("<Q", index) + block[8:] for index in range(count))


def write_model(file, step, mib):
    size = mib // 3 * MIB
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    file.write(struct.pack("<Q", len(header)) + header)
    file.writelines(blocks(step, mib // 3))


def write_optimizer(file, step, mib):
    with zipfile.ZipFile(file, "w") as archive, archive.open(zipfile.ZipInfo("state"), "w") as data:
        data.writelines(blocks(-step - 1000, mib - mib // 3))


def write_state(file, step, mib):
    file.write(json.dumps({"global_step": step, "log_history": []}).encode())


FILES = {
    "model.safetensors": write_model,
    "optimizer.pt": write_optimizer,
    "trainer_state.json": write_state,
}

if __name__ == "__main__":
    root, mib, period = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    start = time.monotonic()
    for step in itertools.count(1):
        (root / f"checkpoint-{step}").mkdir(parents=True)
        for name, write in FILES.items():
            with (root / f"checkpoint-{step}" / name).open("wb") as file:
                write(file, step, mib)
        print(step, flush=True)
        shutil.rmtree(root / f"checkpoint-{step - 2}", ignore_errors=True)
        time.sleep(max(0, start + step * period - time.monotonic()))
