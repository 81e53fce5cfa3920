"""Real servers and fault injection, for the tests, the demo and the benchmarks."""

import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def tool(name):
    """The path of a program that `make tools` fetched, or else of one on PATH."""
    found = shutil.which(name, path=ROOT / ".tools/bin") or shutil.which(name)
    if not found:
        raise FileNotFoundError(f"{name} is not in .tools/bin or on PATH; run `make tools`")
    return found


def public_data(relative=""):
    """A public test file from beside the checkout. The test is skipped where it is absent."""
    import pytest

    path = ROOT.parent / "shared/data" / relative
    if not path.exists():
        pytest.skip(f"the public test data {relative} is absent")
    return path
