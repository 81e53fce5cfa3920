import itertools

import pytest

from tests.support.runs import Run


@pytest.fixture
def url(tmp_path):
    """A directory store. Tests of the network use `s3_url` and `proxy`."""
    return str(tmp_path / "store")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Starts `piton run`. A run that names no directory gets a new, empty one."""
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    runs, numbers = [], itertools.count()

    def start(url, directory=None, *flags, lease=1, **options):
        home = tmp_path / f"run-{next(numbers)}"
        flags = ["--lease", lease, *flags]
        runs.append(Run(home, url, directory or home / "out", flags, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.kill()
