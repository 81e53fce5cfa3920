import pytest

from tests.operator.plane import ControlPlane, Namespace


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as running:
        yield running


@pytest.fixture
def ns(plane):
    return Namespace(plane)
