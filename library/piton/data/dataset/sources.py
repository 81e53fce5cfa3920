"""From URLs, prefixes and patterns to the objects that they name."""

import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from piton.errors import ChangedError, ConfigError, ForbiddenError, NotFoundError
from piton.store import DirectoryStore, S3Store, Store
from piton.urls import Location, split_url

MAX_EXPANSION = 10_000_000
_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{}]*,[^{}]*)\}")
_LOOKUP_THREADS = 16
# About this many entries of a listing cost as much as one HEAD request.
_ENTRIES_PER_LOOKUP = 16


class Blob(NamedTuple):
    """One version of one object."""

    url: str
    size: int
    etag: str


class Stores:
    """Reaches any object by its full URL or absolute path, through one store for each bucket."""

    def __init__(self, connect: Callable[[str], Store]) -> None:
        self._connect = connect
        self._stores: dict[str, Store] = {}

    @classmethod
    def at(cls, endpoint: str | None) -> "Stores":
        return cls(partial(_connect, endpoint))

    def locate(self, url: str) -> tuple[Store, str]:
        if url.startswith("s3://"):
            bucket, key = split_url(url)
            root = f"s3://{bucket}"
        else:
            root, key = "/", url[1:]
        if root not in self._stores:
            self._stores[root] = self._connect(root)
        return self._stores[root], key

    def stat(self, url: str) -> Blob | None:
        store, key = self.locate(url)
        if not key or key.endswith("/"):
            return None
        try:
            info = store.stat(key)
        except NotFoundError:
            return None
        return Blob(url, info.size, info.etag)

    def stat_all(self, urls: Iterable[str]) -> dict[str, Blob]:
        """Those of `urls` that are objects. Many in one folder cost a listing, not a HEAD each."""
        folders = defaultdict(list)
        for url in sorted(set(urls)):
            folders[url.rpartition("/")[0]].append(url)
        found: dict[str, Blob] = {}
        for folder, wanted in folders.items():
            if folder.startswith("s3://") and len(wanted) > _LOOKUP_THREADS:
                found |= self._list_among(wanted)
        rest = [url for wanted in folders.values() for url in wanted if url not in found]
        with ThreadPoolExecutor(_LOOKUP_THREADS) as pool:
            return found | {blob.url: blob for blob in pool.map(self.stat, rest) if blob}

    def _list_among(self, urls: Sequence[str]) -> dict[str, Blob]:
        first, limit, wanted = urls[0], len(urls) * _ENTRIES_PER_LOOKUP, set(urls)
        prefix = os.path.commonprefix([first, urls[-1]])  # noqa: RUF071 (a key is text, not a path)
        try:
            listed = self.under(prefix, after=first, limit=limit)
        except ForbiddenError:
            return {}  # The right to read does not imply the right to list.
        return {blob.url: blob for blob in listed if blob.url in wanted}

    def under(self, prefix: str, *, after: str = "", limit: int | None = None) -> list[Blob]:
        """The objects whose URL starts with `prefix`, less the markers of folders."""
        store, key = self.locate(prefix)
        root = prefix.removesuffix(key).removesuffix("/") + "/"
        return [
            Blob(root + info.key, info.size, info.etag)
            for info in store.list(key, after=after.removeprefix(root), limit=limit)
            if not info.key.endswith("/")
        ]

    def read(self, blob: Blob, start: int, into: memoryview) -> None:
        store, key = self.locate(blob.url)
        length = None if len(into) == blob.size else len(into)  # A range costs the server more.
        with store.open(key, start=start, length=length, etag=blob.etag) as body:
            while into:
                if not (count := body.readinto(into)):
                    raise ChangedError(f"{blob.url} has shrunk since it was listed; list it again")
                into = into[count:]


def _connect(endpoint: str | None, root: str) -> Store:
    return DirectoryStore(root) if root == "/" else S3Store(root, endpoint=endpoint)


def absolute(location: Location) -> str:
    """An s3:// URL as it is, or a path made absolute."""
    text = os.fspath(location).strip()
    if re.match(r"s3://[^/]", text):
        return text
    if not text or re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/|pipe:", text):
        raise ConfigError(f"cannot read {text!r}; give s3://bucket/key or a local path")
    return os.path.abspath(os.path.expanduser(text)).rstrip("/") + "/" * text.endswith("/")


def expand_braces(pattern: str) -> list[str]:
    """`{08..10}` counts inclusively and keeps its padding; `{a,b}` lists; groups multiply."""
    parts = _BRACES.split(pattern)
    if len(parts) == 1:
        return parts
    groups = [_choices(part) if i % 2 else ([part], 0) for i, part in enumerate(parts)]
    if math.prod(len(choices) for choices, _ in groups) > MAX_EXPANSION:
        raise ConfigError(f"{pattern} names over {MAX_EXPANSION:,} objects; give a prefix instead")
    padded = [[str(choice).zfill(width) for choice in choices] for choices, width in groups]
    return ["".join(chosen) for chosen in itertools.product(*padded)]


def _choices(group: str) -> tuple[Sequence[str | int], int]:
    if "," in group:
        return group.split(","), 0
    first, last = ends = group.split("..")
    step = 1 if int(first) <= int(last) else -1
    padded = any(len(end) > 1 and end.startswith("0") for end in ends)
    return range(int(first), int(last) + step, step), max(map(len, ends)) if padded else 0


def resolve(stores: Stores, sources: Location | Iterable[Location]) -> list[Blob]:
    """Every object that `sources` name, in their order. A source that names none is an error."""
    given = [sources] if isinstance(sources, str | os.PathLike) else sources
    patterns = [text for source in given if (text := os.fspath(source).strip())]
    urls = [absolute(url) for pattern in patterns for url in expand_braces(pattern)]
    if not urls:
        raise ConfigError("the dataset has no sources; give a URL, a prefix or a pattern")
    objects = stores.stat_all(url for url in urls if "*" not in url)
    blobs = []
    for url in urls:
        found = [objects[url]] if url in objects else _search(stores, url)
        if not found:
            raise NotFoundError(f"{url} names no object; check its spelling and the endpoint")
        blobs += found
    return blobs


def _search(stores: Stores, url: str) -> list[Blob]:
    if "*" in url:
        only_stars = re.sub(r"([?[])", r"[\1]", url)
        listed = stores.under(url.partition("*")[0])
        return [blob for blob in listed if fnmatchcase(blob.url, only_stars)]
    if url.endswith("/") or not url:
        return stores.under(url or "/")
    # The folder comes first, so that `train` does not take in `train-old/`.
    return stores.under(url + "/") or stores.under(url)
