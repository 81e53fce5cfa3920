"""What a trainer may ask of Piton. It needs none of it.

The hook brings this module into images that lack Piton, so it too runs on Python 3.9.
"""

from __future__ import annotations

import functools
import importlib
import os
import secrets
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from piton.errors import PitonError
from piton.hook.files import CHECKPOINT_VARIABLE as CHECKPOINT_VARIABLE
from piton.hook.files import RESUME_FILE as RESUME_FILE
from piton.hook.files import STATE_VARIABLE as STATE_VARIABLE
from piton.hook.files import resume_from as resume_from

SAMPLES_VARIABLE = "PITON_SAMPLES_DIR"
REQUEST_PREFIX = "wait-"


def should_save() -> bool:
    """Whether Piton asks for a checkpoint now. Call it once a step, on every rank.

    It is true at the same step on every rank, and always false when not run under Piton. After the
    save for a stop notice, the next call waits for SIGTERM.
    """
    listener = _hook().current()
    return listener is not None and bool(listener.should_save())


def saving(step: int | None = None) -> AbstractContextManager[None]:
    """Mark a save: no snapshot is taken inside the block, and one is taken at its end.

    All writes must have ended by then. `step` tells which blocks of the ranks are one save.
    """
    listener = _hook().current()
    return listener.saving(step) if listener else nullcontext()


def wait_until_stored(*, timeout: float | None = None) -> None:
    """Block until the complete saves, other files and samples on disk are in the bucket.

    Raises TimeoutError after `timeout` seconds. Returns at once when not run under Piton.
    """
    state = os.environ.get(STATE_VARIABLE)
    if not state:
        return
    if _hook().is_saving():
        raise PitonError("nothing is stored inside piton.saving(); wait after the block")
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


@functools.cache
def _hook() -> Any:
    """The sidecar's copy if it is loaded, since a process must have one listener only."""
    package = "piton_hook" if "piton_hook" in sys.modules else "piton.hook"
    return importlib.import_module(f"{package}.listener")
