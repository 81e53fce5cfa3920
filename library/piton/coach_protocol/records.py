"""The objects that lie beside the checkpoint: the lock, the markers and the writer's record."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from piton.errors import NotFoundError
from piton.run.entry import MAX_RECORD_BYTES, Count, Record, Text, Token, decode
from piton.run.names import stays_inside
from piton.store import ObjectInfo, Store
from piton.transfer import Content

LOCK = ".lock"
READY = ".ready"
FINISHED = ".finished"
OWN_PREFIX = ".piton-"
RECORD = f"{OWN_PREFIX}ledger"
HEARTBEAT = f"{OWN_PREFIX}heartbeat"
DEFAULT_LEASE = 30.0


def is_reserved(key: str) -> bool:
    return key in (LOCK, READY, FINISHED) or key.startswith(OWN_PREFIX)


def _ordinary(key: str) -> str:
    if is_reserved(key) or not stays_inside(key):
        raise ValueError("is not the path of a file below the prefix")
    return key


Key = Annotated[str, AfterValidator(_ordinary)]


class ObjectDigest(Record):
    """The digest of an object. It holds for as long as the object has this ETag."""

    etag: str
    size: Count
    part_size: Count
    parts: tuple[Token, ...]

    @property
    def content(self) -> Content:
        return Content(self.size, self.part_size, self.parts)


class WriterRecord(Record):
    format: Literal[1] = 1
    writer: Token
    run: Text = ""
    """The run that publishes here. Empty for a trainer that saves here itself."""
    state: Literal["saving", "idle", "closed"] = "saving"
    lease: float = Field(gt=0, le=86400)
    files: dict[Key, ObjectDigest] = Field({})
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


def read_record(store: Store) -> WriterRecord | None:
    data = read(store, RECORD, MAX_RECORD_BYTES)
    return None if data is None else decode(WriterRecord, data, f"{store.url}/{RECORD}")
