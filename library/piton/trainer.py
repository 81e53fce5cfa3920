"""The two things that a trainer may ask of Piton. It needs neither."""

import json
import os
import secrets
import time
from pathlib import Path

STATE_VARIABLE = "PITON_STATE_DIR"
CHECKPOINT_VARIABLE = "PITON_CHECKPOINT_DIR"
SAMPLES_VARIABLE = "PITON_SAMPLES_DIR"
RESUME_FILE = "resume.json"
REQUEST_PREFIX = "wait-"


def resume_from() -> Path | None:
    """The checkpoint that was restored. None on a fresh start, and when not run under Piton."""
    state = os.environ.get(STATE_VARIABLE)
    if not state:
        return None
    path = json.loads(Path(state, RESUME_FILE).read_bytes())["path"]
    return Path(path) if path else None


def wait_until_stored(*, timeout: float | None = None) -> None:
    """Block until the complete checkpoints, other files and samples on disk are in the bucket.

    Raises TimeoutError after `timeout` seconds. Returns at once when not run under Piton.
    """
    state = os.environ.get(STATE_VARIABLE)
    if not state:
        return
    request = Path(state, REQUEST_PREFIX + secrets.token_hex(8))
    request.touch()
    started = time.monotonic()
    try:
        while request.exists():
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"not stored after {timeout:g} s; Piton's log has the cause")
            time.sleep(0.05)
    finally:
        request.unlink(missing_ok=True)
