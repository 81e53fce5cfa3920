"""Kill a training run in the middle of a save, wipe its disk, and resume it from MinIO.

Then stop another with notice, as a preemption does, and lose no work.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from tests.support.runs import PITON, stored  # noqa: E402
from tests.support.servers import Minio  # noqa: E402
from tests.support.wait import until  # noqa: E402

URL = "s3://training/spirals"
TRAIN = [sys.executable, str(HERE / "train.py")]


def say(text):
    print(f"\n== {text}", flush=True)


def under_piton(disk):
    flags = ["--checkpoints", disk / "out", "--marker", "state.json", "--keep-last", "3"]
    return [*PITON, "run", "--store", URL, *flags, "--lease", "3", "--", *TRAIN, disk / "out"]


def kill_during_a_save(disk):
    """Returns the directory of the save that was cut off."""

    def torn_save():
        newest = max((disk / "out").glob("step-*"), default=None)
        late = newest is not None and newest.name >= "step-01200"
        return late and [path.name for path in newest.iterdir()] == ["model.npz"] and newest

    process = subprocess.Popen(under_piton(disk), start_new_session=True)
    try:
        until(lambda: stored(URL), timeout=120, interval=0.1)
        return until(torn_save, timeout=120)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def stop_with_notice(disk):
    flags = ["--store", f"{URL}-on-request", "--checkpoints", disk / "out", "--hook"]
    command = [*PITON, "run", *flags, "--", sys.executable, HERE / "train_on_request.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            if line.startswith("trainer: at step 1000,"):
                say("7. SIGTERM. Piton asks for a save, stores it, and only then passes it on")
                process.terminate()
    shutil.rmtree(disk)
    say(f"8. It exited with {process.returncode}. The same command on an empty disk")
    subprocess.run(command, check=True)


def fingerprint(path):
    weights = np.load(path)
    return hashlib.sha256(b"".join(weights[name].tobytes() for name in weights)).hexdigest()


def compare(undisturbed, disturbed, label):
    expected, actual = (fingerprint(folder / "final.npz") for folder in (undisturbed, disturbed))
    print(f"{'undisturbed':20} {expected}\n{label:20} {actual}")
    print("They are identical." if expected == actual else "They DIFFER.", flush=True)
    return expected == actual


def main(work):
    disk = work / "disk"
    say("1. Train undisturbed, without Piton")
    subprocess.run([*TRAIN, work / "undisturbed"], check=True)

    say(f"2. Train again under `piton run`, which stores each checkpoint in {URL}")
    torn = kill_during_a_save(disk)
    say(f"3. SIGKILL for the trainer and Piton. {torn.name} has only {os.listdir(torn)}")
    shutil.rmtree(disk)
    print("The disk is wiped. The bucket has whole checkpoints only:", flush=True)
    subprocess.run([*PITON, "ls", URL], check=True)

    say("4. The same command on an empty disk")
    subprocess.run(under_piton(disk), check=True)

    say("5. The final weights, the resumed run's fetched from the bucket")
    subprocess.run([*PITON, "restore", URL, work / "result"], check=True)
    after_a_kill = compare(work / "undisturbed", work / "result", "killed and resumed")

    say("6. A preemption gives notice. This trainer saves only when Piton asks it to")
    shutil.rmtree(disk)
    stop_with_notice(disk)
    after_a_notice = compare(work / "undisturbed", disk / "out", "stopped and resumed")
    return 0 if after_a_kill and after_a_notice else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="piton-demo-") as temporary, Minio() as minio:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(minio.env, OMP_NUM_THREADS="1")
        minio.make_bucket("training")
        sys.exit(main(Path(temporary)))
