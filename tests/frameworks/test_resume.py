"""Real trainers under `piton run`: killed at random, wiped, and resumed in their own way."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from piton.run import Journal
from piton.store import open_store
from tests.support import ROOT
from tests.support.wait import until

TRAINERS = Path(__file__).with_name("trainers")
FRAMEWORKS_PYTHON = ROOT / ".work/frameworks/bin/python"
STEPS = 48
PACE = 0.1
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "KERAS_BACKEND": "torch", "HF_HUB_OFFLINE": "1"}


class Job:
    def __init__(self, folder, python, trainer, *arguments):
        self.folder, self.python, self.arguments = folder, python, arguments
        self.script = TRAINERS / f"train_{trainer}.py"
        self.store, self.disk = folder / "store", folder / "disk"
        self.store.mkdir()
        self.launches = 0

    def launch(self, *, piton):
        """On an empty disk."""
        shutil.rmtree(self.disk, ignore_errors=True)
        checkpoints = self.disk / "checkpoints"
        checkpoints.mkdir(parents=True)
        self.launches += 1
        self.report = self.folder / f"report-{self.launches}"
        self.output = self.folder / f"output-{self.launches}"
        self.report.touch()
        command = [self.python, self.script, checkpoints, self.report, STEPS, PACE if piton else 0]
        if piton:
            options = ["--store", self.store, "--checkpoints", checkpoints, "--lease", 2]
            command = [Path(sys.executable).with_name("piton"), "run", *options, "--", *command]
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [*map(str, command), *self.arguments],
                env=os.environ | ENVIRONMENT,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def said(self, key):
        lines = map(json.loads, self.report.read_text().split("\n")[:-1])
        return [line[key] for line in lines if key in line]

    def wait_for(self, condition):
        until(lambda: condition() or self.process.poll() is not None, timeout=600)
        assert self.process.poll() in (None, 0), self.output.read_text()

    def stored(self):
        entry = Journal(open_store(str(self.store))).newest()
        return entry.checkpoints if entry else ()

    def kill(self, *, trainer_first=False):
        """If the trainer dies first, the last flush meets whatever it left."""
        if self.process.poll() is not None:
            return
        if not trainer_first:
            self.process.kill()
        for pid in self.said("pid"):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait(timeout=120)

    def weights(self):
        assert self.process.wait(timeout=600) == 0, self.output.read_text()
        (weights,) = self.said("weights")
        return weights


def assert_survives(job, kills):
    chance = random.Random(job.script.name)
    try:
        job.launch(piton=False)
        undisturbed = job.weights()
        starts = []
        for kill in range(kills):
            job.launch(piton=True)
            steps = chance.randint(3, 7)
            job.wait_for(lambda steps=steps: len(job.said("step")) >= steps and job.stored())
            time.sleep(chance.uniform(PACE, 3 * PACE))
            job.kill(trainer_first=kill % 2)
            starts.append(min(job.said("step"), default=STEPS))
        job.launch(piton=True)
        assert job.weights() == undisturbed
        starts.append(min(job.said("step"), default=STEPS))
    finally:
        job.kill()
    assert not [each.defect for each in job.stored() if each.healthy is False]
    assert starts == sorted(starts)
    assert starts[0] == 0 < starts[1]


@pytest.mark.slow
def test_plain_pytorch_overwriting_two_files(tmp_path):
    assert_survives(Job(tmp_path, sys.executable, "torch"), kills=2)


@pytest.mark.frameworks
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "trainer",
    [
        "torch",
        "huggingface",
        "accelerate",
        "lightning",
        "dcp",
        "tensorflow",
        "keras",
        "keras backup",
        "orbax",
        "sb3",
    ],
)
def test_a_killed_run_ends_as_an_undisturbed_one(tmp_path, trainer):
    if not FRAMEWORKS_PYTHON.exists():
        pytest.skip("the frameworks are not installed; run `make test-frameworks`")
    assert_survives(Job(tmp_path, FRAMEWORKS_PYTHON, *trainer.split()), kills=4)
