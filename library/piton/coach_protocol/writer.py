"""The writer's side: the lock, the record and the heartbeat."""

import contextlib
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from piton.coach_protocol.monitor import WriterMonitor
from piton.coach_protocol.records import (
    DEFAULT_LEASE,
    HEARTBEAT,
    LOCK,
    RECORD,
    ObjectDigest,
    WriterRecord,
    find,
    read_record,
)
from piton.errors import AlreadyExistsError, PitonError, SecondWriterError, UnfencedStoreError
from piton.store import Store
from piton.transfer import Content

log = logging.getLogger(__name__)


class PrefixWriter:
    """One writer. The latest to take the lock owns the prefix, and earlier ones are refused.

    Coach's readers need fixed names, so this detects a second writer but cannot fence it.
    """

    def __init__(
        self, store: Store, writer: str, *, run: str = "", lease: float = DEFAULT_LEASE
    ) -> None:
        self._store = store
        self._record = WriterRecord(writer=writer, run=run, lease=lease)
        self._owner = False
        self._left_lock = False
        self._stop_heartbeat: threading.Event | None = None

    @property
    def torn(self) -> bool:
        return bool(self._record.torn)

    @contextlib.contextmanager
    def locked(self) -> Iterator[bool]:
        """Hold the lock for one save. Yields whether this writer is new to the prefix."""
        self.check()
        self._take_lock()
        try:
            yield self._claim()
        except BaseException:
            # Coach's readers see only the lock, so it stays while the files are of two saves.
            if not self.torn:
                with contextlib.suppress(PitonError):
                    self._release()
            raise
        self._release()

    def stored_content(self, key: str) -> Content | None:
        """What the object holds, if it is still as the record says."""
        written = self._record.files.get(key)
        if written and (found := find(self._store, key)) and found.etag == written.etag:
            return written.content
        return None

    def has_written(self, key: str) -> bool:
        return key in self._record.files

    def expect(self, keys: Collection[str], *, in_use: Collection[str] = ()) -> None:
        """Call before writing, so that whoever comes after a kill knows what may be there."""
        pending, torn = self._record.pending.union(keys), self._record.torn.union(in_use)
        self.check()
        self._change(pending=pending, torn=torn)
        self._write()

    def wrote(self, contents: Mapping[str, Content]) -> None:
        written = {
            key: ObjectDigest(
                etag=self._store.stat(key).etag, size=c.size, part_size=c.part_size, parts=c.parts
            )
            for key, c in contents.items()
        }
        self._change(files=self._record.files | written, pending=self._record.pending - {*written})

    def obsolete_keys(self, keys: Collection[str]) -> list[str]:
        """What was written besides `keys`, and has not been replaced by somebody else since."""
        known = [key for key in self._record.files.keys() - keys if self.stored_content(key)]
        return sorted({*known, *self._record.pending.difference(keys)})

    def keep_only(self, keys: Collection[str]) -> None:
        """The pointer names a whole checkpoint. Forget all but `keys`."""
        files = {key: written for key, written in self._record.files.items() if key in keys}
        self._change(files=files, pending=self._record.pending & {*keys}, torn=frozenset())

    def set_marker(self, marker: str, present: bool) -> None:
        if present:
            self._store.put(marker, b"")
        elif find(self._store, marker):
            self._store.delete([marker])

    def flush(self) -> None:
        self.check()
        self._write()

    def close(self) -> None:
        """Stop the heartbeat, and tell readers that it stopped on purpose."""
        if self._stop_heartbeat:
            self._stop_heartbeat.set()
            self._stop_heartbeat = None
        if self._owner and not self._left_lock:
            self._change(state="closed")
            with contextlib.suppress(SecondWriterError):
                self.flush()
        self._owner = False

    def check(self) -> None:
        if self._owner and (now := read_record(self._store)) and now.writer != self._record.writer:
            raise SecondWriterError(
                f"{self._store.url} was taken over by {now.run or 'another trainer'}; "
                "stop one of the two writers, or give each its own prefix"
            )

    def _take_lock(self) -> None:
        monitor, first_sign = WriterMonitor(self._store, self._record.lease), None
        while True:
            state = monitor.lock()
            if state == "free":
                if self._create_lock():
                    break
            elif state == "stale" or self._lock_is_ours():
                log.warning("taking over the lock of an unfinished save at %s", self._store.url)
                self._store.put(LOCK, b"")
                break
            elif first_sign not in (None, monitor.lock_sign):
                raise SecondWriterError(
                    f"another writer is saving to {self._store.url}; "
                    "stop one of the two writers, or give each its own prefix"
                )
            else:
                first_sign = monitor.lock_sign
            time.sleep(min(1, self._record.lease / 10))
        self._left_lock = True

    def _create_lock(self) -> bool:
        try:
            self._store.put(LOCK, b"", if_absent=True)
        except AlreadyExistsError:
            return False
        except UnfencedStoreError:
            self._store.put(LOCK, b"")
        return True

    def _lock_is_ours(self) -> bool:
        """A run has one writer, so the lock of its earlier publisher needs no waiting for."""
        if self._left_lock:
            return True
        record = read_record(self._store) if self._record.run else None
        return bool(record and record.state == "saving" and record.run == self._record.run)

    def _claim(self) -> bool:
        before = read_record(self._store)
        self._change(state="saving")
        # What a trainer saved here may be its only copy: a publisher must not inherit and prune it.
        if before and bool(before.run) == bool(self._record.run):
            self._change(files=before.files, pending=before.pending, torn=before.torn)
        self._write()
        self._owner = True
        self._beat()
        if self._stop_heartbeat is None:
            self._stop_heartbeat = threading.Event()
            arguments = (weakref.ref(self), self._stop_heartbeat, self._record.lease / 3)
            threading.Thread(target=_send_heartbeats, args=arguments, daemon=True).start()
        return before is None or before.writer != self._record.writer or before.state == "closed"

    def _release(self) -> None:
        self.check()
        self._change(state="idle")
        try:
            if self._owner:
                self._write()
        finally:
            self._store.delete([LOCK])
            self._left_lock = False

    def _beat(self) -> None:
        self._store.put(HEARTBEAT, secrets.token_hex(8).encode())

    def _change(self, **members: Any) -> None:
        self._record = self._record.model_copy(update=members)

    def _write(self) -> None:
        self._store.put(RECORD, self._record.encode())


def _send_heartbeats(
    ref: weakref.ref[PrefixWriter], stopped: threading.Event, interval: float
) -> None:
    """Stops when the writer is garbage collected, because its user need not close it."""
    while not stopped.wait(interval) and (writer := ref()):
        try:
            writer.check()
            writer._beat()
        except SecondWriterError:
            return
        except PitonError as error:
            log.warning(
                "a heartbeat was not stored, so readers may take this writer for dead: %s", error
            )
        del writer
