from tests.sidecar.conftest import launch, out, url

__all__ = ["launch", "out", "url"]
