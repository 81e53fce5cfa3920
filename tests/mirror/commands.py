"""Running `piton` as a user does, in a process group that a test can kill."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.runs import PITON


class Command:
    def __init__(self, arguments, log):
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*PITON, *map(str, arguments)],
                cwd=log.parent,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def ends_with(self, status):
        assert self.process.wait(timeout=200) == status, self.output
        assert "Traceback" not in self.output
        return self.output

    def kill(self):
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def piton(tmp_path):
    """Starts a command in `tmp_path`. With `script`, that Python text is its trainer."""
    started = []

    def start(*arguments, script=None):
        tail = ["--", sys.executable, "-c", script] if script else []
        started.append(Command([*arguments, *tail], tmp_path / f"output-{len(started)}"))
        return started[-1]

    yield start
    for command in started:
        command.kill()
