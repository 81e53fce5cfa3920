"""The real `piton` command, with a puppet for a trainer: the test writes the files itself."""

import io
import json
import os
import random
import signal
import struct
import subprocess
import sys
import zipfile
from contextlib import suppress

from piton.run import Journal
from piton.store import open_store
from tests.support.wait import until

PITON = [sys.executable, "-m", "piton_sidecar"]

# It starts by recording its environment, and exits with the number that appears in `exit`.
_PUPPET = """
env > "$0/env.tmp"; echo $$ > "$0/pid"; mv "$0/env.tmp" "$0/started"
until [ -s "$0/exit" ]; do sleep 0.05; done; exit "$(cat "$0/exit")"
"""


def piton(*arguments, status=0, **options):
    done = subprocess.run(
        [*PITON, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def newest_entry(url):
    return Journal(open_store(str(url))).newest()


def stored(url):
    """The names of the run's checkpoints, oldest first."""
    entry = newest_entry(url)
    return [each.name for each in entry.checkpoints] if entry else []


def keys(url, prefix=""):
    return [info.key for info in open_store(str(url)).list(prefix)]


def contents(root):
    """Each file's bytes and each link's target."""
    return {
        str(path.relative_to(root)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in root.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def weights(seed, size=4096):
    """A valid safetensors file."""
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"weight": tensor}).encode()
    return struct.pack("<Q", len(header)) + header + random.Random(seed).randbytes(size)


def archive(seed, size=4096):
    """A valid zip file, as most frameworks' state files are."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(zipfile.ZipInfo("state"), random.Random(seed).randbytes(size))
    return buffer.getvalue()


def trainer_files(step, *, size=4096, loss=None, best=None, seed=None):
    """What Hugging Face's Trainer saves, in its order."""
    seed = step if seed is None else seed
    history = [] if loss is None else [{"step": step, "eval_loss": loss}]
    state = {"global_step": step, "log_history": history, "best_model_checkpoint": best}
    return {
        "model.safetensors": weights(seed, size),
        "optimizer.pt": archive(seed),
        "scheduler.pt": archive(seed, 64),
        "rng_state.pth": archive(seed, 32),
        "trainer_state.json": json.dumps(state).encode(),
    }


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def save(root, step, **options):
    return write(root / f"checkpoint-{step}", trainer_files(step, **options))


class Run:
    """One `piton run`, in a process group of its own."""

    def __init__(self, home, url, directory, flags, *, env=None, prefix=(), trap="", user=None):
        home.mkdir(parents=True)
        self.home, self.url, self.directory = home, url, directory
        home.chmod(0o777)
        command = ["sh", "-c", trap + _PUPPET, home]
        arguments = ["run", "--store", url, "--checkpoints", directory, *flags, "--", *command]
        with (home / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *PITON, *map(str, arguments)],
                stdout=log,
                stderr=log,
                stdin=subprocess.DEVNULL,
                env=os.environ | (env or {}),
                start_new_session=True,
                user=user,
            )

    @property
    def log(self):
        return (self.home / "log").read_text()

    @property
    def has_started(self):
        return (self.home / "started").exists()

    @property
    def environment(self):
        lines = (self.home / "started").read_text().splitlines()
        return dict(line.split("=", 1) for line in lines if "=" in line)

    @property
    def resume(self):
        with open(f"{self.environment['PITON_STATE_DIR']}/resume.json") as file:
            return json.load(file)

    def until(self, condition):
        """Fails at once, with the log, if the process ends first."""

        def check():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"piton exited with {self.process.returncode}:\n{self.log}"
            return result

        try:
            return until(check)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log}") from None

    def started(self):
        self.until(lambda: self.has_started)
        return self

    def says(self, text):
        self.until(lambda: text in self.log)

    def stores(self, name):
        self.until(lambda: stored(self.url)[-1:] == [name])

    def settle(self):
        """Return when the sidecar has judged and stored all that is on disk now."""
        request = f"{self.environment['PITON_STATE_DIR']}/wait-test"
        open(request, "w").close()
        self.until(lambda: not os.path.exists(request))

    def exit(self, code=0):
        (self.home / "exit").write_text(str(code))
        return self

    def kill_trainer(self):
        os.kill(int((self.home / "pid").read_text()), signal.SIGKILL)
        return self

    def ends(self, status=0):
        until(lambda: self.process.poll() is not None, message=self.log)
        assert self.process.returncode == status, self.log
        assert "Traceback" not in self.log
        return self

    def signal(self, number):
        self.process.send_signal(number)
        return self

    def kill(self):
        """As when the machine vanishes."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
