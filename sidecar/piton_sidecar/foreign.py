"""Telling a run's objects from those that another tool left under its prefix."""

import re
from collections.abc import Sequence
from contextlib import suppress

from piton.config.base import overlap
from piton.errors import StoreError
from piton.store import Store

_OURS = re.compile(
    r"\.lock$|\.probe$|\.doctor-|journal/9\d{11}\.json$"
    r"|(checkpoints|files|manifests|incomplete|nodes)/\d{6,12}-"
    r"|(samples|logs)/(\.heads|node-\d+|follower-\d+)/"
)
_KEYS_LOOKED_AT = 1000


def is_ours(key: str) -> bool:
    return _OURS.match(key) is not None


def adoption_hint(store: Store, expected: Sequence[str] = ()) -> str:
    """For a run with no checkpoint. Empty if it has nothing foreign outside the `expected` URLs."""
    with suppress(StoreError):
        for info in store.list(limit=_KEYS_LOOKED_AT):
            url = f"{store.url}/{info.key}"
            if not (is_ours(info.key) or any(overlap(url, each) for each in expected)):
                return (
                    f"it has other files, such as {info.key}; if a sync loop stored them, "
                    "`piton adopt` makes a run of them"
                )
    return ""
