"""What users install, away from this checkout and its environment."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT

README = (ROOT / "README.md").read_text()
SOURCES = ("library", "sidecar", "operator")
PINS = [f"--constraint={ROOT}/requirements/{name}.txt" for name in ("image", "test")]
TRAINER = """
import json, os, pathlib, piton
resumed = piton.resume_from()
step = int(str(resumed).rpartition("-")[2]) if resumed else 0
folder = pathlib.Path(os.environ["PITON_CHECKPOINT_DIR"], f"checkpoint-{step + 10}")
folder.mkdir()
(folder / "pytorch_model.bin").write_text("weights")
(folder / "trainer_state.json").write_text(json.dumps({"global_step": step + 10}))
print("started at", step)
"""


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository that holds the working tree's packages."""
    copy = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ".", cwd=source)
    [built] = source.glob("*.whl")
    return built


def install(requirement, directory):
    run(sys.executable, "-m", "venv", "--without-pip", directory / "venv")
    programs = directory / "venv" / "bin"
    pip = (sys.executable, "-m", "pip", "--python", programs / "python")
    run(*pip, "install", "--no-compile", *PINS, requirement)
    return programs


def assert_resumes(programs, url, directory):
    for disk, step in [("first", 0), ("second", 10)]:
        options = ("--store", url, "--checkpoints", directory / disk)
        trainer = (programs / "python", "-c", TRAINER)
        output = run(programs / "piton", "run", *options, "--", *trainer, cwd=directory)
        assert f"started at {step}" in output
    assert "checkpoint-20" in run(programs / "piton", "ls", url, cwd=directory)


def test_wheel_holds_every_file_of_the_packages(wheel, source):
    expected = {
        str(file.relative_to(source / root))
        for root in SOURCES
        for file in (source / root).rglob("*")
        if file.is_file() and ".egg-info" not in str(file)
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert "piton/py.typed" in expected


@pytest.mark.parametrize(
    ("origin", "extras"),
    [
        ("wheel", ""),
        pytest.param("wheel", "[operator,data]", marks=pytest.mark.slow),
        pytest.param("git", "", marks=pytest.mark.slow),
        pytest.param("git", "[operator,data]", marks=pytest.mark.slow),
    ],
)
def test_install_runs_and_resumes_a_trainer(origin, extras, wheel, source, s3_url, tmp_path):
    # Older releases of pip refuse a git URL with no host.
    url = wheel.as_uri() if origin == "wheel" else f"git+file://localhost{source}"

    programs = install(f"piton-operator{extras} @ {url}", tmp_path)

    if extras:
        run(programs / "python", "-c", "import piton.data, piton_operator.__main__", cwd=tmp_path)
    else:
        installed = {path.name for path in tmp_path.glob("venv/lib/*/site-packages/*")}
        assert installed & {"piton", "botocore", "kopf"} == {"piton"}
    assert "TrainingJob" in run(programs / "kubectl-piton", "--help", cwd=tmp_path)
    assert_resumes(programs, s3_url, tmp_path)


@pytest.mark.slow
def test_the_readmes_install_command_gives_piton_and_numpy(source, tmp_path):
    (script,) = re.findall(r"```sh\n(python3 -m venv .*?)```", README, re.S)
    clone = shutil.copytree(source, tmp_path / "clone")

    output = run("sh", "-ec", f"{script} command -v piton; python -c 'import numpy'", cwd=clone)

    assert output.endswith(f"{clone}/.venv/bin/piton\n")
