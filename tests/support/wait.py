"""Waiting for a condition, never for a fixed time."""

import time


def until(condition, timeout=60, *, interval=0.02, message=None):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            what = message or getattr(condition, "__qualname__", condition)
            raise AssertionError(f"{what}: still {value!r} after {timeout} s")
        time.sleep(interval)
    return value
