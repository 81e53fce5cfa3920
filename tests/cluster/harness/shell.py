"""Where things are, and how programs are run."""

import fcntl
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
HERE = Path(__file__).parent
TOOLS = ROOT / ".tools" / "bin"
WORK = ROOT / ".work"
STATE = WORK / "cluster"
KUBECONFIG = STATE / "kubeconfig"
STARTED = time.monotonic()
PROGRESS_SECONDS = 30


class ClusterError(Exception):
    pass


def environment():
    path = os.pathsep.join([str(TOOLS), os.path.dirname(sys.executable), os.environ["PATH"]])
    return {
        **os.environ,
        "DEBIAN_FRONTEND": "noninteractive",
        "KUBECACHEDIR": str(STATE / "kubectl-cache"),
        "KUBECONFIG": str(KUBECONFIG),
        "PATH": path,
    }


def run(*command, stdin="", check=True):
    """The command's output. With `check=False`, its errors follow."""
    command = [str(word) for word in command]
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, cwd=ROOT, env=environment()
    )
    if not check:
        return done.stdout + done.stderr
    if done.returncode:
        raise ClusterError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextmanager
def step(what):
    """Says when it begins and ends, and every so often that it is still going."""
    began, over = time.monotonic(), threading.Event()

    def say(state):
        # One write, since threads build at once.
        print(
            f"[{(time.monotonic() - STARTED) / 60:4.1f} min] {what}{state}\n",
            end="",
            file=sys.stderr,
        )

    def keep_saying():
        while not over.wait(PROGRESS_SECONDS):
            say(f": still going after {time.monotonic() - began:.0f} s")

    say("")
    threading.Thread(target=keep_saying, daemon=True).start()
    try:
        yield
    finally:
        over.set()
    say(f": done in {time.monotonic() - began:.0f} s")


def fetch_tools(*groups):
    with step("Fetching the cluster's programs into .tools"):
        run(sys.executable, ROOT / "scripts" / "fetch_tools.py", *groups)


@contextmanager
def lock(name, *, shared=False):
    """Held against every process that uses this checkout's cluster."""
    WORK.mkdir(exist_ok=True)
    with (WORK / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
