import pytest

from piton.store import DirectoryStore
from tests.mirror.commands import piton  # noqa: F401
from tests.mirror.rig import Spy


@pytest.fixture
def spy(tmp_path):
    return Spy(DirectoryStore(tmp_path / "bucket"))
