import pytest

from tests.trainers.rig import in_memory


@pytest.fixture(autouse=True)
def _in_memory():
    with in_memory():
        yield
