"""Finds and opens experience files: local or in a bucket, plain, zipped or still growing."""

import glob
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import partial

from piton.data.globs import matches_glob
from piton.errors import ConfigError, DamagedError, NotFoundError
from piton.run.streams import CHUNK_BYTES, Stream, find_stream, list_streams, read_stream
from piton.store.location import StoreLocator
from piton.urls import Location

SUFFIXES = (".json", ".zip")
_WRITTEN = "**/output-*.json"
"""The files to look for in subfolders when a folder, such as a run's `samples`, has none itself."""


class ExperienceFiles:
    def __init__(self) -> None:
        self._stores = StoreLocator()

    def find(self, inputs: Location | Iterable[Location]) -> list[str]:
        """One location is a file, a directory, a prefix or a glob. A list is taken literally."""
        if isinstance(inputs, str | os.PathLike):
            location = os.fspath(inputs).removeprefix("file://")
            matches = set(self._remote(location) if "://" in location else _local(location))
            # Ray extracts x.zip to x.json beside it, which would then be read twice.
            matches -= {f"{m.removesuffix('.zip')}.json" for m in matches if m.endswith(".zip")}
            found = sorted(matches, key=_numeric_order)
        elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes):
            found = [os.path.expanduser(item).removeprefix("file://") for item in inputs]
        else:
            raise ConfigError(f"inputs must be a path, a URL or a list, not {inputs!r}")
        if not found:
            raise ConfigError(
                f"no experience files (*.json, *.zip) were found in {inputs!r}; check its spelling"
            )
        return found

    def read(self, file: str) -> Iterator[tuple[str, Iterable[bytes]]]:
        """The name and the chunks of a file, or of each JSON file in a zip."""
        if not file.endswith(".zip"):
            yield file, self._chunks(file)
        elif "://" not in file:
            yield from _members(file, file)
        else:
            with tempfile.NamedTemporaryFile() as copy:
                copy.writelines(self._chunks(file))
                copy.flush()
                yield from _members(copy.name, file)

    def _chunks(self, file: str) -> Iterator[bytes]:
        if "://" not in file:
            with open(file, "rb") as local:
                yield from iter(partial(local.read, CHUNK_BYTES), b"")
            return
        store, key = self._stores.locate(file)
        stream = find_stream(store, key)
        if stream is None:
            raise NotFoundError(f"{file} does not exist; check its spelling")
        yield from read_stream(store, stream)

    def _remote(self, url: str) -> list[str]:
        store, key = self._stores.locate(url)
        if key and not key.endswith("/") and find_stream(store, key):
            return [url]
        if wildcard := re.search(r"[*?[]", key):
            folder = key[: wildcard.start()].rpartition("/")[0]
            streams = [s for s in list_streams(store, folder) if matches_glob(s.key, key)]
        else:
            streams = _in_folder(list_streams(store, key), key)
        return [f"{store.url}/{stream.key}" for stream in streams]


def _in_folder(streams: list[Stream], folder: str) -> list[Stream]:
    depth = len(re.findall("[^/]+", folder))
    direct = [s for s in streams if s.key.count("/") == depth and s.key.endswith(SUFFIXES)]
    return direct or [s for s in streams if matches_glob(s.key, _WRITTEN)]


def _local(location: str) -> list[str]:
    path = os.path.abspath(os.path.expanduser(location))
    if os.path.isfile(path):
        return [path]
    if not os.path.isdir(path):
        return _glob(path)
    folder = glob.escape(path)
    direct = [file for suffix in SUFFIXES for file in _glob(f"{folder}/*{suffix}")]
    return direct or _glob(f"{folder}/{_WRITTEN}")


def _glob(pattern: str) -> list[str]:
    return list(filter(os.path.isfile, glob.glob(pattern, recursive=True)))


def _numeric_order(name: str) -> tuple[str, str]:
    """A sort key by which a writer's file 10 follows its file 9."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name), name


def _members(path: str, where: str) -> Iterator[tuple[str, Iterable[bytes]]]:
    def chunks(member: zipfile.ZipInfo) -> Iterator[bytes]:
        try:
            with archive.open(member) as body:
                yield from iter(partial(body.read, CHUNK_BYTES), b"")
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise DamagedError(
                f"{where} cannot be unzipped: {error}; replace it or leave it out"
            ) from error

    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise DamagedError(
            f"{where} cannot be unzipped: {error}; replace it or leave it out"
        ) from error
    with archive:
        members = [
            m for m in archive.infolist() if re.search(r"(^|/)[^./][^/]*\.json$", m.filename)
        ]
        if not members:
            raise DamagedError(f"{where} holds no .json file; leave it out")
        for member in members:
            yield f"{where}:{member.filename!r}", chunks(member)
