"""How many samples each archive holds: counted, or looked up in an index."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pydantic import BaseModel, NonNegativeInt, ValidationError

from piton.data.dataset.archives import Archive, SampleUnit, is_archive, is_tar, split_name
from piton.data.dataset.readahead import MIB, Fetch, ReadAhead, ReadAheadLimits
from piton.data.dataset.sources import ObjectSources, ObjectVersion, resolve
from piton.errors import ConfigError, DamagedError, ForbiddenError, NewerFormatError
from piton.urls import Location, absolute

MAX_UNINDEXED = 2048 * MIB
"""Each rank counts for itself, so past this many bytes of tar an index is required."""

_FORMAT = 1
_MAX_INDEX = 256 * MIB
_ARCHIVES_AT_ONCE = 8


class ArchiveCounts(BaseModel):
    size: NonNegativeInt
    members: NonNegativeInt
    groups: NonNegativeInt


class _Versioned(BaseModel):
    format: int


class _Index(_Versioned):
    archives: dict[str, ArchiveCounts]


class SampleCounter:
    """Counts each archive at most once, and none that the index lists with its present size."""

    def __init__(
        self, stores: ObjectSources, fetch: Fetch, index: str | None, *, lenient: bool
    ) -> None:
        self._fetch, self._lenient = fetch, lenient
        self._folder = _folder(index) if index else ""
        self._archives = _load(stores, index) if index else {}

    def counts(
        self, blobs: Sequence[ObjectVersion], unit: SampleUnit, *, limited: bool
    ) -> list[int]:
        if unit == "object":
            return [1] * len(blobs)
        unknown = {blob for blob in blobs if is_archive(blob.url) and not self._knows(blob)}
        size = sum(blob.size for blob in unknown if is_tar(blob.url))
        if limited and size > MAX_UNINDEXED:
            raise ConfigError(
                f"splitting samples evenly needs each archive's count, and {size / 2**30:.1f} GiB "
                f"of tar files such as {min(unknown).url} are in no index; run "
                "piton.data.write_index(sources, url) once and pass index=url, or pass equal=False"
            )
        for blob, counts in _count_archives(self._fetch, sorted(unknown), self._lenient).items():
            self._archives[self._name(blob)] = counts
        return [self._count(blob, unit) for blob in blobs]

    def _name(self, blob: ObjectVersion) -> str:
        return blob.url.removeprefix(self._folder)

    def _knows(self, blob: ObjectVersion) -> bool:
        counts = self._archives.get(self._name(blob))
        return counts is not None and counts.size == blob.size

    def _count(self, blob: ObjectVersion, unit: SampleUnit) -> int:
        if not is_archive(blob.url):
            return 1
        counts = self._archives[self._name(blob)]
        return counts.groups if unit == "group" else counts.members


def write_index(
    sources: Location | Iterable[Location], index: Location, *, endpoint: str | None = None
) -> None:
    """Count the samples in every archive of `sources`, and store the counts at `index`.

    This reads each tar file once. `Dataset(sources, index=index)` then starts without counting.
    """
    stores, url = ObjectSources.at(endpoint), absolute(index)
    store, key = stores.locate(url)
    if not key.endswith(".json"):
        raise ConfigError(f"the index {url} must end in .json, so that it cannot replace data")
    archives = [blob for blob in resolve(stores, sources) if is_archive(blob.url)]
    counted = _count_archives(stores.read, archives, lenient=False)
    # Names are relative to the index, so that it stays true in a copy of the folder.
    named = {blob.url.removeprefix(_folder(url)): counts for blob, counts in counted.items()}
    store.put(key, _Index(format=_FORMAT, archives=named).model_dump_json(indent=1).encode())


def _folder(url: str) -> str:
    return url.rpartition("/")[0] + "/"


def _load(stores: ObjectSources, url: str) -> dict[str, ArchiveCounts]:
    store, key = stores.locate(url)
    text = store.get(key, limit=_MAX_INDEX).decode("utf-8-sig", "replace")
    try:
        if _Versioned.model_validate_json(text).format > _FORMAT:
            raise NewerFormatError(f"the index {url} is from a later release; upgrade Piton")
        return _Index.model_validate_json(text).archives
    except ValidationError as error:
        raise DamagedError(
            f"{url} is not a dataset's index; write one with piton.data.write_index"
        ) from error


def _count_archives(
    fetch: Fetch, blobs: Sequence[ObjectVersion], lenient: bool
) -> dict[ObjectVersion, ArchiveCounts]:
    with ThreadPoolExecutor(_ARCHIVES_AT_ONCE) as pool:
        return dict(
            zip(blobs, pool.map(partial(_count_archive, fetch, lenient), blobs), strict=True)
        )


def _count_archive(fetch: Fetch, lenient: bool, blob: ObjectVersion) -> ArchiveCounts:
    """With `lenient`, an unreadable archive counts the samples before its fault."""
    members = groups = 0
    key = None
    limits = ReadAheadLimits(
        memory=8 * MIB if is_tar(blob.url) else 0, requests=2, share_a_thread=False
    )
    try:
        with ReadAhead(fetch, [(blob, 0)], limits) as files:
            for name, _ in Archive(next(iter(files))):
                members += 1
                if (parts := split_name(name)) and parts[0] != key:
                    key, groups = parts[0], groups + 1
    except (DamagedError, ForbiddenError):
        if not lenient:
            raise
        members, groups = max(0, members - 1), max(0, groups - 1)
    return ArchiveCounts(size=blob.size, members=members, groups=groups)
