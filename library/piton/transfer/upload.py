"""Writing one object, part by part, from a local file or from another object."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

from piton.errors import StoreError
from piton.store.base import Multipart, ObjectInfo, Store
from piton.store.body import CHUNK, Body
from piton.store.parallel import TaskLock
from piton.transfer.content import Content, Stored, Upload, part_size_for, part_sizes
from piton.transfer.download import read_part
from piton.transfer.local_file import LocalFile
from piton.transfer.workers import Task

_WORTH_COPYING = 64 * 1024
"""Below this, sending the bytes is quicker than the two requests of a copy."""


class ObjectWrite(ABC):
    """The task that finishes the last part completes the object."""

    def __init__(self, store: Store, key: str, size: int, part_size: int) -> None:
        self._store, self._key, self._size, self._part_size = store, key, size, part_size
        self._sizes = part_sizes(size, part_size)
        self._parts_left = len(self._sizes)
        self._multipart: Multipart | None = None
        self._lock = TaskLock()
        self._looked = False
        self._original: ObjectInfo | None = None

    def tasks(self) -> Iterator[Task]:
        for index, size in enumerate(self._sizes):
            yield Task(size, partial(self._run, index))

    @property
    def unfinished(self) -> Multipart | None:
        return self._multipart

    @abstractmethod
    def _send(self, index: int) -> None: ...

    def _run(self, index: int) -> None:
        self._send(index)
        with self._lock:
            self._parts_left -= 1
            if not self._parts_left and self._multipart:
                self._multipart.complete()
                self._multipart = None

    def _begin(self) -> Multipart:
        with self._lock:
            self._multipart = self._multipart or self._store.multipart(self._key, self._part_size)
            return self._multipart

    def _put(self, index: int, body: Body) -> None:
        if len(self._sizes) == 1:
            self._store.put_body(self._key, body)
        else:
            self._begin().put(index, body)

    def _copied(self, index: int, source: Store, stored: Stored) -> bool:
        """Try a copy inside the store. If that fails, the caller sends the bytes instead."""
        if self._size < _WORTH_COPYING or not self._store.copies_from(source):
            return False
        try:
            if not (info := self._find_original(source, stored)):
                return False
            if len(self._sizes) == 1:
                self._store.copy(self._key, source, info)
            else:
                self._begin().copy(index, source, info, self._sizes[index])
        except StoreError:
            self._original = None
            return False
        return True

    def _find_original(self, source: Store, stored: Stored) -> ObjectInfo | None:
        """A copy reads no byte, so it would carry damage into every later checkpoint."""
        with self._lock:
            if not self._looked:
                self._looked = True
                info = source.stat(stored.key)
                if info.transferred and info.size == stored.content.size:
                    self._original = info
            return self._original


class FileUpload(ObjectWrite):
    def __init__(self, store: Store, upload: Upload, smallest_part: int) -> None:
        self._file, self._previous = LocalFile(upload.path), upload.previous
        self._inspect, size = upload.inspect, self._file.size
        super().__init__(store, upload.key, size, part_size_for(size, smallest_part))
        self._digests = [""] * len(self._sizes)

    def content(self) -> Content:
        return Content(self._size, self._part_size, tuple(self._digests) if self._size else ())

    def _send(self, index: int) -> None:
        start, size = index * self._part_size, self._sizes[index]
        with self._file.part(start, size, self._inspect) as (digest, body):
            self._digests[index] = digest
            if not self._reused(index):
                self._put(index, body)
        if size > CHUNK:  # It was read a second time, as it was sent.
            self._file.check()

    def _reused(self, index: int) -> bool:
        if not self._previous or self._previous.key == self._key:
            return False
        old = self._previous.content
        return (
            old.part_size == self._part_size
            and old.parts[index : index + 1] == (self._digests[index],)
            and (len(self._sizes) > 1 or old.size == self._size)
            and self._copied(index, self._store, self._previous)
        )


class ObjectCopy(ObjectWrite):
    def __init__(self, store: Store, key: str, source: Store, stored: Stored) -> None:
        super().__init__(store, key, stored.content.size, stored.content.part_size)
        self._source, self._stored = source, stored

    def _send(self, index: int) -> None:
        if self._copied(index, self._source, self._stored):
            return
        chunks = partial(self._chunks, index)
        size = self._sizes[index]
        self._put(index, Body(size, chunks) if size else Body.of(b"".join(chunks())))

    def _chunks(self, index: int) -> Iterator[bytes]:
        """One chunk behind the reader, so that a damaged part is never sent to its end."""
        held = b""
        for chunk in read_part(self._source, self._stored.key, self._stored.content, index):
            if held:
                yield held
            held = chunk
        yield held
