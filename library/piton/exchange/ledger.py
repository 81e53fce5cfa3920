"""The objects that accompany the checkpoint, and what an onlooker can tell from them."""

import time
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from piton.errors import ConfigError, NotFoundError
from piton.run.entry import MAX_RECORD_BYTES, Count, Record, Text, Token, decode
from piton.run.names import stays_inside
from piton.store import ObjectInfo, Store
from piton.transfer import Content

LOCK = ".lock"
READY = ".ready"
FINISHED = ".finished"
OURS = ".piton-"
LEDGER = f"{OURS}ledger"
HEARTBEAT = f"{OURS}heartbeat"
DEFAULT_LEASE = 30.0

WriterState = Literal["unknown", "saving", "alive", "silent", "closed", "finished"]


def is_reserved(key: str) -> bool:
    return key in (LOCK, READY, FINISHED) or key.startswith(OURS)


def _ordinary(key: str) -> str:
    if is_reserved(key) or not stays_inside(key):
        raise ValueError("is not the path of a file below the prefix")
    return key


Key = Annotated[str, AfterValidator(_ordinary)]


class Written(Record):
    """The digest of an object. It holds for as long as the object has this ETag."""

    etag: str
    size: Count
    part_size: Count
    parts: tuple[Token, ...]

    @property
    def content(self) -> Content:
        return Content(self.size, self.part_size, self.parts)


class Ledger(Record):
    format: Literal[1] = 1
    writer: Token
    run: Text = ""
    """The run that publishes here. Empty for a trainer that saves here itself."""
    state: Literal["saving", "idle", "closed"] = "saving"
    lease: float = Field(gt=0, le=86400)
    files: dict[Key, Written] = Field({})
    pending: frozenset[Key] = frozenset()
    """Keys that the writer may have written, with no digest on record."""
    torn: frozenset[Key] = frozenset()
    """Keys that readers use and that were being overwritten: they may be from different saves."""


def read(store: Store, key: str, limit: int) -> bytes | None:
    try:
        return store.get(key, limit=limit)
    except NotFoundError:
        return None


def find(store: Store, key: str) -> ObjectInfo | None:
    try:
        return store.stat(key)
    except NotFoundError:
        return None


def read_ledger(store: Store) -> Ledger | None:
    data = read(store, LEDGER, MAX_RECORD_BYTES)
    return None if data is None else decode(Ledger, data, f"{store.url}/{LEDGER}")


class _Stillness:
    """How long a value has stayed the same, by this process's own monotonic clock."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = 0.0

    def measure(self, value: object, asked: float) -> float:
        """`asked` precedes the requests, so that a pause during them is not taken for silence."""
        if value != self._value:
            self._value, self._since = value, time.monotonic()
        return asked - self._since


class Onlooker:
    """Watches a prefix. `lease` is for writers that state none, as Coach's own does not."""

    def __init__(self, store: Store, lease: float) -> None:
        self._store = store
        self._lease = lease
        self._lock = _Stillness()
        self._writer = _Stillness()
        self.lock_sign: object = None
        """Changes whenever the lock's holder shows life."""

    def lock(self) -> Literal["free", "held", "stale"]:
        asked = time.monotonic()
        found = find(self._store, LOCK)
        if found is None:
            return "free"
        if found.size and any(self._store.list("journal/", limit=1)):
            raise ConfigError(
                f"{self._store.url} holds a Piton run, which has a .lock of its own; "
                "use another prefix, such as the run's checkpoints.publish.url"
            )
        ledger = read_ledger(self._store)
        saver = ledger if ledger and ledger.state == "saving" else None
        self.lock_sign = (found.modified, found.etag, saver and self._beat(saver))
        lease = saver.lease if saver else self._lease
        return "stale" if self._lock.measure(self.lock_sign, asked) >= lease else "held"

    def writer(self) -> WriterState:
        """It takes two calls, one lease apart, to see that a writer is silent."""
        asked = time.monotonic()
        if find(self._store, FINISHED):
            return "finished"
        ledger = read_ledger(self._store)
        if ledger is None:
            return "unknown"
        if ledger.state == "closed":
            return "closed"
        if self._writer.measure(self._beat(ledger), asked) >= ledger.lease:
            return "silent"
        return "saving" if ledger.state == "saving" else "alive"

    def _beat(self, ledger: Ledger) -> tuple[str, bytes | None]:
        return ledger.writer, read(self._store, HEARTBEAT, 1 << 10)
