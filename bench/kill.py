"""SIGKILL a trainer and its mirror at a random instant, restore, and see what Trainer would pick.

Trainer takes the highest-numbered directory, unchecked. A restore is torn if that directory is not
byte for byte one save, and old if it is whole but not the last save that the trainer finished.
Each tool gets the same instants, spread evenly over the second period of saving.
"""

import argparse
import collections
import io
import multiprocessing
import os
import random
import shlex
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench._clients import environment
from bench._saver import FILES
from piton_sidecar import cli
from tests.support import tool
from tests.support.servers import Minio
from tests.support.wait import until

SAVER = Path(__file__).with_name("_saver.py")

# Mirroring and restoring. The loops never pause, and nothing is deleted: their best case.
PEERS = {
    "aws": (
        "while :; do {tool} s3 sync --quiet {local} s3://{remote}; done",
        "{tool} s3 sync --quiet s3://{remote} {local}",
    ),
    "rclone": (
        "while :; do {tool} copy -q --s3-no-check-bucket {local} bench:{remote}; done",
        "{tool} copy -q bench:{remote} {local}",
    ),
    "mc": (
        "{tool} --quiet mirror --watch --overwrite {local} bench/{remote}",
        "{tool} --quiet mirror bench/{remote} {local}",
    ),
}

# Piton starts twice in each trial, from a process that has already imported it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "__main__",
        *(f"piton_sidecar.{name}" for name in ("cli.run", "cli.restore", "runtime.leader")),
    ]
)


def play(words, env, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    sys.argv = words
    cli.main() if words[0] == "piton" else os.execvp(words[0], words)


def start(words, env, log):
    process = FORKS.Process(target=play, args=([*map(str, words)], env, log))
    process.start()
    return process


def trial(name, instant, minio, options):
    with tempfile.TemporaryDirectory(dir=options.directory) as temporary:
        home, remote = Path(temporary), f"bench/{Path(temporary).name}"
        disk, back, saved, log = (home / each for each in ("disk", "back", "saved", "log"))
        disk.mkdir()
        saved.touch()
        env = environment(name, minio.env, home) | {"PATH": os.environ["PATH"]}
        saver = [sys.executable, "-S", SAVER, disk, options.mib, options.period]
        train = f"exec {shlex.join(map(str, saver))} > {saved}"
        if name == "piton":
            url = f"s3://{remote}"
            run = ["piton", "run", "--store", url, "--checkpoints", disk, "sh", "-c", train]
            restore = ["piton", "restore", url, back]
        else:
            up, down = (each.replace("{tool}", tool(name)) for each in PEERS[name])
            run = ["sh", "-c", f"{up.format(local=disk, remote=remote)} & {train}"]
            restore = ["sh", "-c", down.format(local=back, remote=remote)]
        process = start(run, env, log)
        try:
            until(lambda: any(disk.iterdir()), interval=0.005)
            time.sleep(options.period * (1 + instant))
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.join()
        time.sleep(0.2)  # A request that was sent in full may still land.
        start(restore, env, log).join()
        store = minio.store(f"s3://{remote}")
        store.delete([info.key for info in store.list()])
        return judge(back, len(saved.read_text().split()), options.mib, log)


def judge(restored, finished, mib, log):
    steps = [int(path.name.split("-")[1]) for path in restored.glob("checkpoint-*")]
    if not steps:
        if "damaged" in log.read_text():
            return "torn"
        return "nothing" if finished else "newest"
    for name, write in FILES.items():
        path, expected = restored / f"checkpoint-{max(steps)}" / name, io.BytesIO()
        write(expected, max(steps), mib)
        if not path.exists() or path.read_bytes() != expected.getvalue():
            return "torn"
    return "old" if max(steps) < finished else "newest"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", default=["piton", *PEERS], choices=["piton", *PEERS])
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--mib", type=int, default=96)
    parser.add_argument("--period", type=float, default=4, help="seconds between saves")
    parser.add_argument("--parallel", type=int, default=1, help="trials at a time")
    parser.add_argument("--directory", default="/dev/shm")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    instants = [(index + rng.random()) / options.trials for index in range(options.trials)]
    rng.shuffle(instants)
    plan = [(name, instant) for instant in instants for name in options.tools]
    counts = collections.Counter()
    with (
        tempfile.TemporaryDirectory(dir=options.directory) as data,
        Minio(data) as minio,
        ThreadPoolExecutor(options.parallel) as pool,
    ):
        minio.make_bucket("bench")
        verdicts = pool.map(lambda each: trial(*each, minio, options), plan)
        for (name, instant), verdict in zip(plan, verdicts, strict=True):
            counts[name, verdict] += 1
            print(f"{name} at {instant:.3f}: {verdict}", file=sys.stderr)
    print(f"{options.mib} MiB every {options.period:g} s, load {os.getloadavg()[1]:.1f}\n")
    print("| Tool | Trials | Torn | Old | Nothing yet | Newest |\n|---|---|---|---|---|---|")
    for name in options.tools:
        row = [counts[name, verdict] for verdict in ("torn", "old", "nothing", "newest")]
        print(f"| {name} | {options.trials} | {' | '.join(map(str, row))} |")
    return 1 if counts["piton", "torn"] else 0


if __name__ == "__main__":
    sys.exit(main())
