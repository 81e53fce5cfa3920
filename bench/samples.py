"""What mirroring costs at scale, and how soon lines and checkpoints arrive.

The scale runs use a directory as the store, so that they measure Piton and not the server.
"""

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

from piton.streams import Tail
from tests.follow.rig import Trainer
from tests.support.servers import Minio
from tests.support.wait import until

IDLE_SECONDS = 30
ROUNDS = 15
WAITING = "import piton, sys; piton.wait_until_stored(); print('stored', flush=True); input()"


@contextmanager
def piton(*arguments):
    command = [Path(sys.executable).with_name("piton"), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def scale(root, count):
    samples = root / "samples"
    samples.mkdir()
    for number in range(count):
        (samples / f"sample_{number}.bin").write_bytes(os.urandom(1024))
    flags = ("--store", root / "run", "--samples", samples)
    with piton("run", *flags, "--", sys.executable, "-c", WAITING) as process:
        assert process.stdout.readline() == b"stored\n"
        busy = cpu_seconds(process)
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(process) - busy) / IDLE_SECONDS
        peak = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    assert len(list(root.glob("run/samples/node-0/*/*"))) == count
    print(f"{count:,} samples: {busy:.1f} s of CPU, {int(peak) >> 10} MiB, then {idle:.1%} idle")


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
    for count in (5_000, 50_000):
        with tempfile.TemporaryDirectory() as root:
            scale(Path(root), count)
    with tempfile.TemporaryDirectory() as root, Minio() as minio:
        os.environ.update(minio.env)
        latency(Path(root), minio)


if __name__ == "__main__":
    main()
