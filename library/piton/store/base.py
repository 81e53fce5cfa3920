"""The one interface to storage."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ObjectInfo:
    key: str
    size: int
    etag: str
    """Opaque; it changes when the object does."""
    modified: float
    """Seconds since 1970, by the store's clock."""


class Store(ABC):
    """Objects under one URL. Keys are relative to it and use `/`.

    A store makes no request until it is used, is safe across threads and forks, and pickles.
    Each call has a timeout, retries transient faults for a bounded time with the same bytes, and
    raises a `StoreError` that names the object.
    """

    url: str

    @abstractmethod
    def put(self, key: str, data: bytes, *, if_absent: bool = False) -> None:
        """Write an object atomically. With `if_absent`, raise AlreadyExistsError if it exists."""

    @abstractmethod
    def open(
        self, key: str, *, start: int = 0, length: int | None = None, etag: str | None = None
    ) -> io.RawIOBase:
        """Stream an object, or a range of it, in one request when nothing fails.

        A cut-off body is resumed from the same version or raises; it never ends early.
        Another version than `etag` raises ChangedError.
        """

    def get(self, key: str, *, limit: int | None = None) -> bytes:
        """A whole object. One that is larger than `limit` raises DamagedError."""
        raise NotImplementedError

    @abstractmethod
    def stat(self, key: str) -> ObjectInfo:
        """Raise NotFoundError only when the object is known to be absent."""

    @abstractmethod
    def list(
        self, prefix: str = "", *, after: str = "", limit: int | None = None
    ) -> Iterator[ObjectInfo]:
        """Objects whose key starts with `prefix` and sorts above `after`, by UTF-8 bytes."""

    @abstractmethod
    def children(self, prefix: str = "") -> Iterator[str]:
        """Names directly below `prefix`, which is empty or ends in `/`. Folders end in `/`."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Delete objects. An absent one is no error."""

    @abstractmethod
    def abort_uploads(self, keys: Iterable[str]) -> int:
        """Abort the unfinished multipart uploads to exactly these keys, and count them."""
