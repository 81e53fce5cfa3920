"""What mirroring costs at scale, and how soon lines and checkpoints arrive.

The scale runs use a directory as the store, so that they measure Piton and not the server.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench._chart import spread
from bench._site import usage
from piton.run.streams import Tail
from tests.follow.rig import Trainer
from tests.support.servers import Minio
from tests.support.wait import until

TRICKLE_SAMPLES, TRICKLE_PAUSE = 200, 0.05
ROUNDS = 15
TRAINER = """
import piton, sys
for _ in sys.stdin:
    piton.wait_until_stored()
    print("stored", flush=True)
"""


@contextmanager
def piton(*arguments):
    command = [Path(sys.executable).with_name("piton"), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until_stored(process):
    process.stdin.write(b"\n")
    process.stdin.flush()
    assert process.stdout.readline() == b"stored\n"


def mirror(process, samples, numbers, pause=0.0):
    """The seconds from the first write until all is stored, and Piton's CPU seconds."""
    started, cpu = time.monotonic(), usage(process.pid)["cpu"]
    for number in numbers:
        (samples / f"sample_{number}.bin").write_bytes(b"%01024d" % number)
        time.sleep(pause)
    wait_until_stored(process)
    return time.monotonic() - started, usage(process.pid)["cpu"] - cpu


def scale(root, count, idle_seconds):
    """A burst of samples. The start of the process is left out, as it would flatter the ratio."""
    samples = root / "samples"
    samples.mkdir()
    flags = ("--store", root / "run", "--samples", samples)
    with piton("run", *flags, "--", sys.executable, "-c", TRAINER) as process:
        wait_until_stored(process)
        figures = mirror(process, samples, range(count))
        assert len(list(root.glob("run/samples/node-0/*/*"))) == count
        if idle_seconds:
            busy = usage(process.pid)["cpu"]
            time.sleep(idle_seconds)
            idle = (usage(process.pid)["cpu"] - busy) / idle_seconds
            more = range(count, count + TRICKLE_SAMPLES)
            seconds, cpu = mirror(process, samples, more, TRICKLE_PAUSE)
            peak = usage(process.pid)["memory"]
            print(
                f"beside {count:,} samples: {idle:.1%} of a core when idle, {cpu / seconds:.1%} for"
                f" {1 / TRICKLE_PAUSE:.0f} new ones a second; peak {peak:.0f} MiB"
            )
    return figures


def compare(count, repeats, idle_seconds):
    found = {count: [], 10 * count: []}
    for repeat in range(repeats):
        for each, figures in found.items():
            with tempfile.TemporaryDirectory() as root:
                figures.append(scale(Path(root), each, 0 if repeat else idle_seconds))
    for column, name in enumerate(("until stored", "CPU")):
        few, many = ([run[column] for run in runs] for runs in found.values())
        ratio = statistics.median(many) / statistics.median(few)
        print(
            f"{name}: {spread(few)} s for {count:,}, {spread(many)} s for ten times: {ratio:.1f}x"
        )


def delays(name, act, arrived):
    found = []
    for number in range(ROUNDS + 1):
        time.sleep(random.uniform(0, 1.5))
        act(number)
        started = time.monotonic()
        until(lambda number=number: arrived(number))
        found.append(time.monotonic() - started)
    found = found[1:]  # The first waits for the process to start.
    print(f"{name}: median {statistics.median(found):.2f} s, worst {max(found):.2f} s")


def latency(root, minio):
    url = f"s3://{minio.make_bucket()}/run"
    trainer, tail = Trainer(minio.store(url)), Tail(minio.store(url))
    (root / "samples").mkdir()
    weights = root / "model/current/weights"
    with (
        piton("follow", url, root / "model", "--samples", root / "samples"),
        (root / "samples/a.jsonl").open("ab", buffering=0) as lines,
    ):
        delays(
            "commit to follower",
            trainer.save,
            lambda step: weights.exists() and weights.read_bytes() == b"w%d" % step,
        )
        delays("line to reader", lambda _: lines.write(b"{}\n"), lambda _: tail.poll())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5000, help="and ten times as many")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--idle", type=int, default=30, help="seconds")
    parser.add_argument("--scale-only", action="store_true", help="leave out the delays")
    options = parser.parse_args()
    compare(options.samples, options.repeats, options.idle)
    if options.scale_only:
        return
    with tempfile.TemporaryDirectory() as root, Minio() as minio:
        os.environ.update(minio.env)
        latency(Path(root), minio)


if __name__ == "__main__":
    main()
