"""The time that a training step spends writing experience: Piton against Ray's JsonWriter.

Both get the same batches, in one process and on the same local disk, taking turns.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RAY = ROOT / ".work/ray"
ROUNDS = 15

if Path(sys.prefix).resolve() != RAY.resolve():
    python = RAY / "bin/python"
    os.execv(python, [python, "-P", __file__, str(ROOT / "library"), *sys.path[1:]])
sys.path += sys.argv[1:]  # Piton and what it needs, after Ray's own packages.

import numpy as np  # noqa: E402
from ray.rllib.offline import JsonWriter  # noqa: E402
from ray.rllib.policy.sample_batch import SampleBatch  # noqa: E402

from piton.data import ExperienceWriter  # noqa: E402

random = np.random.default_rng(0)


def batch_of(observations):
    steps = len(observations) - 1
    return SampleBatch(
        obs=observations[:-1],
        new_obs=observations[1:],
        actions=random.integers(0, 4, steps),
        rewards=random.random(steps, np.float32),
        terminateds=np.zeros(steps, bool),
        infos=[{"lives": 3}] * steps,
    )


def frames(count):
    """Blocks of flat colour, which compress as a game's screen does."""
    return random.integers(0, 255, (count, 12, 12, 4), np.uint8).repeat(7, 1).repeat(7, 2)


WORK = {
    "1 step of 4 floats": (batch_of(random.random((2, 4), np.float32)), 2000),
    "200 steps of 4 floats": (batch_of(random.random((201, 4), np.float32)), 200),
    "1,000 steps of 376 floats": (batch_of(random.random((1001, 376), np.float32)), 8),
    "200 steps of 84x84x4 frames": (batch_of(frames(201)), 8),
}


def seconds_per_write(writer_class, batch, writes):
    with tempfile.TemporaryDirectory(dir=ROOT / ".work") as directory:
        writer = writer_class(directory)
        began = time.perf_counter()
        for _ in range(writes):
            writer.write(batch)
        return (time.perf_counter() - began) / writes


def cell(seconds):
    middle, least, most = (1000 * pick(seconds) for pick in (statistics.median, min, max))
    return f"{middle:.3g} ({least:.3g}-{most:.3g})"


print(f"One write, as the median and range of {ROUNDS} rounds\n")
print("| Batch | Ray, ms | Piton, ms | Piton's share |\n|---|--:|--:|--:|")
for name, work in WORK.items():
    times = {JsonWriter: [], ExperienceWriter: []}
    for turn in range(ROUNDS):
        for writer_class in list(times)[:: 1 if turn % 2 else -1]:
            times[writer_class].append(seconds_per_write(writer_class, *work))
    theirs, ours = times.values()
    share = statistics.median(ours) / statistics.median(theirs)
    print(f"| {name} | {cell(theirs)} | {cell(ours)} | {share:.2f} |", flush=True)
