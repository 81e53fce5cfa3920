import pytest

from piton.store import DirectoryStore
from tests.follow.rig import Trainer, Watching
from tests.mirror.commands import piton  # noqa: F401
from tests.mirror.rig import Spy


@pytest.fixture
def bucket(tmp_path):
    return DirectoryStore(tmp_path / "bucket")


@pytest.fixture
def spy(bucket):
    """The follower's way to the bucket."""
    return Spy(bucket)


@pytest.fixture
def trainer(bucket):
    return Trainer(bucket)


@pytest.fixture
def watch(spy, tmp_path):
    """Each call is a restart on the same directory."""
    made = []

    def start(*include):
        if made:
            made[-1].cache.close()
        made.append(Watching(spy, tmp_path / "follower", include))
        return made[-1]

    yield start
    for each in made:
        each.cache.close()
