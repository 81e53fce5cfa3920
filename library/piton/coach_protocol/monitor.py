"""What a reader, or a second writer, can tell about the writer of a prefix."""

import time
from typing import Literal

from piton.coach_protocol.records import (
    FINISHED,
    HEARTBEAT,
    LOCK,
    WriterRecord,
    find,
    read,
    read_record,
)
from piton.errors import ConfigError
from piton.silence import SilenceTimer
from piton.store import Store

WriterState = Literal["unknown", "saving", "alive", "silent", "closed", "finished"]


class WriterMonitor:
    """Watches a prefix. `lease` is for writers that state none, as Coach's own does not."""

    def __init__(self, store: Store, lease: float) -> None:
        self._store = store
        self._lease = lease
        self._lock = SilenceTimer()
        self._writer = SilenceTimer()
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
        record = read_record(self._store)
        saver = record if record and record.state == "saving" else None
        self.lock_sign = (found.modified, found.etag, saver and self._beat(saver))
        lease = saver.lease if saver else self._lease
        return "stale" if self._lock.measure(self.lock_sign, asked) >= lease else "held"

    def writer(self) -> WriterState:
        """It takes two calls, one lease apart, to see that a writer is silent."""
        asked = time.monotonic()
        if find(self._store, FINISHED):
            return "finished"
        record = read_record(self._store)
        if record is None:
            return "unknown"
        if record.state == "closed":
            return "closed"
        if self._writer.measure(self._beat(record), asked) >= record.lease:
            return "silent"
        return "saving" if record.state == "saving" else "alive"

    def _beat(self, record: WriterRecord) -> tuple[str, bytes | None]:
        return record.writer, read(self._store, HEARTBEAT, 1 << 10)
