import pytest

from tests.layouts.scene import Scene


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path / "checkpoints")
