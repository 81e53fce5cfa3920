"""The plugin's connection: its environment variables, its URL rules and its exceptions."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from piton.data.dataset.readahead import ObjectFile, ReadAhead, ReadAheadLimits
from piton.data.dataset.sources import ObjectSources, ObjectVersion
from piton.errors import (
    ChangedError,
    ConfigError,
    ForbiddenError,
    NoSuchBucketError,
    NotFoundError,
    StoreError,
    UnavailableError,
)
from piton.store import S3Store, Store
from piton.store.environment import variable
from piton.urls import split_url


# Callers catch the plugin's built-in exceptions, and can still tell the causes apart.
class _Absent(NotFoundError, ValueError): ...


class _NoBucket(NoSuchBucketError, ValueError): ...


class _Forbidden(ForbiddenError, ValueError): ...


class _Unavailable(UnavailableError, ValueError): ...


class _Failed(StoreError, ValueError): ...


class _Empty(NotFoundError, AssertionError): ...


_AS_VALUE_ERROR: dict[type, type[StoreError]] = {
    NotFoundError: _Absent,
    NoSuchBucketError: _NoBucket,
    ForbiddenError: _Forbidden,
    UnavailableError: _Unavailable,
}
_offered: ContextVar[ObjectFile | None] = ContextVar("offered", default=None)


class Handler:
    """Reads objects by their URL. It connects on first use, in each process for itself."""

    def __init__(self) -> None:
        self.stores = ObjectSources(_connect)
        self._limits = _limits()
        self._known: dict[str, ObjectVersion] = {}

    def file_exists(self, url: str) -> bool:
        with _as_value_errors():
            return self.stores.stat(_checked(url)) is not None

    def get_file_size(self, url: str) -> int:
        return self._stat(url).size

    def list_files(self, url: str) -> list[str]:
        with _as_value_errors():
            blobs = self.stores.under(_checked(url))
        self._known |= {blob.url: blob for blob in blobs}
        return [blob.url for blob in blobs]

    def s3_read(self, url: str) -> bytes:
        with self.open(url) as file:
            return file.read()

    def resolve(self, urls: Iterable[str]) -> list[str]:
        urls = [_checked(url) for url in urls]
        with _as_value_errors():
            objects = self.stores.stat_all(urls)
        self._known |= objects
        resolved = []
        for url in urls:
            if not (found := [url] if url in objects else self.list_files(url)):
                raise _Empty(f"The directory {url} does not contain any objects.")
            resolved += found
        return resolved

    def blob(self, url: str) -> ObjectVersion:
        known = self._known.get(url)
        # Reading an empty object takes no request, which would show that it was replaced.
        return known if known and known.size else self._stat(url)

    @contextmanager
    def open(self, url: str) -> Iterator[ObjectFile]:
        """The object as it is now, and all of it from that one version."""
        offered = _offered.get()
        if offered is not None and offered.blob.url == url:
            _offered.set(None)
        with _as_value_errors():
            with self._file(self.blob(url), offered) as file:
                if not _is_replaced(file):
                    yield file
                    return
            self._known[url] = self._stat(url)
            with self._file(self._known[url], None) as file:
                yield file

    def prefetch(self, urls: Iterable[str]) -> Iterator[str]:
        """Yields `urls`, fetching ahead. Opening each before taking the next finds it fetched.

        The file is handed over out of band, since the methods in between are the user's to
        override, and take only a URL or an index.
        """
        spans = ((self._known.get(url) or ObjectVersion(url, 0, ""), 0) for url in urls)
        with ReadAhead(self.stores.read, spans, self._limits) as files:
            for file in files:
                _offered.set(file)
                try:
                    yield file.blob.url
                finally:
                    if _offered.get() is file:
                        _offered.set(None)

    def offer_was_taken(self) -> bool:
        return _offered.get() is None

    @contextmanager
    def _file(self, blob: ObjectVersion, offered: ObjectFile | None) -> Iterator[ObjectFile]:
        if offered is not None and offered.blob == blob:
            yield offered
            return
        with ReadAhead(self.stores.read, [(blob, 0)], self._limits) as files:
            yield next(iter(files))

    def _stat(self, url: str) -> ObjectVersion:
        with _as_value_errors():
            blob = self.stores.stat(_checked(url))
        if blob is None:
            raise _Absent(f"{url} does not exist; check its spelling")
        return blob


def file_exists(url: str) -> bool:
    """Whether exactly this object exists. A store that refuses or does not answer raises."""
    return Handler().file_exists(url)


def get_file_size(url: str) -> int:
    """The size in bytes. Raises ValueError if the object is absent."""
    return Handler().get_file_size(url)


def list_files(url: str) -> list[str]:
    """The full URLs of all objects whose URL starts with this text."""
    return Handler().list_files(url)


def _is_replaced(file: ObjectFile) -> bool:
    """Whether the object is newer than its listing, which shows at the first byte."""
    try:
        file.read(1)
    except ChangedError:
        return True
    file.seek(0)
    return False


def _checked(url: str) -> str:
    split_url(url)
    return url


@contextmanager
def _as_value_errors() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        if isinstance(error, ValueError):
            raise
        raise _AS_VALUE_ERROR.get(type(error), _Failed)(str(error)) from error


def _is_off(name: str) -> bool:
    return (variable(name) or "").startswith("0")


def _limits() -> ReadAheadLimits:
    limits = ReadAheadLimits()
    if size := variable("S3_BUFFER_SIZE"):
        if not size.isdecimal() or int(size) == 0:
            raise ConfigError(f"S3_BUFFER_SIZE is {size!r}; give a number of bytes")
        limits = replace(limits, block=int(size))
    if variable("S3_DISABLE_MULTI_PART_DOWNLOAD") == "ON":
        limits = replace(limits, requests=1)
    return limits


def _connect(bucket: str) -> Store:
    endpoint = variable("S3_ENDPOINT_URL")
    if endpoint and "://" not in endpoint:
        endpoint = ("http://" if _is_off("S3_USE_HTTPS") else "https://") + endpoint
    proxy, port = variable("S3_PROXY_HOST"), variable("S3_PROXY_PORT")
    return S3Store(
        bucket,
        endpoint=endpoint or None,
        region=variable("AWS_REGION") or "us-west-2",
        addressing="path",
        verify=not _is_off("S3_VERIFY_SSL"),
        proxy=(f"{proxy}:{port}" if port else proxy) if proxy else None,
    )
