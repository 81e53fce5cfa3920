"""Where things are, and how programs are run."""

import fcntl
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
HERE = Path(__file__).parent
TOOLS = ROOT / ".tools" / "bin"
WORK = ROOT / ".work"
STATE = WORK / "cluster"
KUBECONFIG = STATE / "kubeconfig"


class ClusterError(Exception):
    pass


def environment():
    path = f"{TOOLS}{os.pathsep}{os.environ['PATH']}"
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


def say(step):
    print(f"{step}\n", end="", file=sys.stderr)  # One write, since threads build at once.


def fetch_tools(*groups):
    say("Fetching the cluster's programs into .tools")
    run(sys.executable, ROOT / "scripts" / "fetch_tools.py", *groups)


@contextmanager
def lock(name, *, shared=False):
    """Held against every process that uses this checkout's cluster."""
    WORK.mkdir(exist_ok=True)
    with (WORK / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
