"""Holding one version of some files still while they upload."""

import os
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from piton.errors import ChangedError, DiskError
from piton_sidecar.disk.tree import FileStat, Tree, describe

_CLOCK_TICK_NS = 20_000_000


class Pins:
    """A hard link outlives the trainer's rotation. Only a copy outlives an overwrite in place."""

    def __init__(
        self, root: Path, work_dir: Path, entries: Mapping[str, FileStat], *, copy: bool = False
    ) -> None:
        """Raises ChangedError unless all of `entries` were on disk at one instant."""
        self._root = root
        self._entries = entries
        self._files = {path: entry for path, entry in entries.items() if entry.kind == "file"}
        self._ctimes: dict[str, int] = {}
        self.sources: dict[str, Path] = {}
        try:
            (work_dir / "pins").mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(dir=work_dir / "pins"))
        except OSError:  # A full disk. The files are then read where they are.
            self._folder = Path(tempfile.mkdtemp(prefix="piton-"))
        try:
            self._link()
            if copy and self._has_room():
                self._copy()
        except BaseException:
            self.release()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def add(self, content: bytes) -> Path:
        """A file of our own making, which lives as long as the pins."""
        try:
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(content)
        except OSError as error:
            raise DiskError(f"cannot write in {self._folder}: {error.strerror}") from error
        return Path(file.name)

    def verify(self) -> None:
        """Raises ChangedError if what was read may not be what was surveyed."""
        for path, ctime_ns in self._ctimes.items():
            now = describe(self.sources[path])
            # Rotation moves ctime too, but then the trainer's name for the file is gone.
            if not self._is_as_surveyed(path, now) or (
                now
                and now.ctime_ns != ctime_ns
                and self._is_as_surveyed(path, describe(f"{self._root}/{path}"))
            ):
                raise self._changed(path)

    def release(self) -> Tree:
        """The entries, with the ctimes that our own links have left on them."""
        shutil.rmtree(self._folder, ignore_errors=True)
        after = dict(self._entries)
        for path in self._files:
            now = describe(f"{self._root}/{path}")
            if now and self._is_as_surveyed(path, now):
                after[path] = now
        return after

    def _link(self) -> None:
        # Two writes within one tick of the clock can leave the same mtime.
        youngest = max((entry.mtime_ns for entry in self._files.values()), default=0)
        if 0 <= time.time_ns() - youngest < _CLOCK_TICK_NS:
            time.sleep(_CLOCK_TICK_NS / 1e9)
        for index, path in enumerate(self._files):
            self.sources[path] = self._folder / str(index)
            try:
                os.link(f"{self._root}/{path}", self.sources[path], follow_symlinks=False)
            except OSError:  # Without a link, rotation can spoil this upload but not the bucket.
                self.sources[path] = self._root / path
        for path in self._files:
            now = describe(self.sources[path])
            if now is None or not self._is_as_surveyed(path, now):
                raise self._changed(path)
            self._ctimes[path] = now.ctime_ns

    def _has_room(self) -> bool:
        """For the copy, and still for the trainer's next save."""
        size = sum(entry.size for entry in self._files.values())
        return shutil.disk_usage(self._folder).free > 2 * size

    def _copy(self) -> None:
        copies = {path: self._folder / f"{index}.copy" for index, path in enumerate(self._files)}
        try:
            for path, copy in copies.items():
                shutil.copyfile(self.sources[path], copy, follow_symlinks=False)
        except OSError:
            for copy in copies.values():
                copy.unlink(missing_ok=True)
            return
        self.verify()
        for link in self.sources.values():
            if link.parent == self._folder:
                link.unlink()
        self.sources, self._ctimes = copies, {}

    def _is_as_surveyed(self, path: str, now: FileStat | None) -> bool:
        return now is not None and now.version == self._files[path].version

    def _changed(self, path: str) -> ChangedError:
        return ChangedError(f"{self._root / path} changed while it was being stored")
