"""Places that take new files, and never replace one."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from piton.errors import (
    AlreadyExistsError,
    ConfigError,
    ForbiddenError,
    NotFoundError,
    UnfencedStoreError,
)
from piton.staging import staged_file
from piton.store import Store
from piton.trainer import SAMPLES_VARIABLE
from piton.urls import Location


def samples_directory(given: Location | None) -> Path:
    """The directory, created. By default it is the one that the sidecar mirrors."""
    location = os.environ.get(SAMPLES_VARIABLE) if given is None else os.fspath(given)
    if not location:
        raise ConfigError(
            f"there is no directory to write to; pass one, or set {SAMPLES_VARIABLE}, "
            "as samples.path and `piton run --samples` do"
        )
    if "://" in location:
        raise ConfigError(f"{location} is a URL; give a directory, and let the sidecar mirror it")
    directory = Path(os.path.abspath(os.path.expanduser(location)))
    directory.mkdir(parents=True, exist_ok=True)
    return directory


class FileTarget(Protocol):
    def names(self, start: str) -> Iterable[str]:
        """The names in use that begin with `start`, as far as they can be listed."""

    def create(self, name: str, data: bytes) -> bool:
        """Write a whole file. False if the name is in use."""


class DirectoryTarget:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def names(self, start: str) -> list[str]:
        return [name for name in os.listdir(self._directory) if name.startswith(start)]

    def create(self, name: str, data: bytes) -> bool:
        try:
            with staged_file(self._directory / name, replace=False) as staged:
                staged.write_bytes(data)
        except FileExistsError:
            return False
        return True


class StoreTarget:
    """Works with credentials that may only put, and on stores without put-if-absent."""

    def __init__(self, store: Store, folder: str = "") -> None:
        self._store = store
        self._folder = folder
        self._seen_free: str | None = None

    def names(self, start: str) -> list[str]:
        try:
            listing = self._store.list(self._folder + start)
            return [info.key.removeprefix(self._folder) for info in listing]
        except ForbiddenError:
            return []

    def create(self, name: str, data: bytes) -> bool:
        key = self._folder + name
        retry = key == self._seen_free
        if not retry:
            with contextlib.suppress(NotFoundError, ForbiddenError):
                self._store.stat(key)
                return False
            self._seen_free = key
        ours = True
        try:
            self._store.put(key, data, if_absent=True)
        except UnfencedStoreError:
            self._store.put(key, data)
        except AlreadyExistsError:
            ours = False
            with contextlib.suppress(ForbiddenError):
                ours = retry and self._store.holds(key, data)  # The failed put may have landed.
        self._seen_free = None
        return ours
