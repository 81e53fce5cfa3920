"""Putting restored files into a directory that may not be empty. Nothing in it is destroyed."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from piton.errors import DiskError
from piton.run import FileRecord, fetch_files
from piton.run.names import parents
from piton.run.restore import set_attributes
from piton.transfer import Transfer
from piton_sidecar.disk.tree import Tree, describe


class Placement:
    """Files are staged beside the directory, where no framework looks, and renamed into it."""

    def __init__(self, root: Path, work_dir: Path, local: Tree) -> None:
        self._root = root
        self._work_dir = work_dir
        self._local = local
        self._staging = work_dir / "staging"
        self._staged: dict[str, str] = {}
        self._batches = 0
        self.aside: Path | None = None
        self.moved: list[str] = []
        self.clear()

    def clear(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staged = {}

    def stage(self, transfer: Transfer, files: Sequence[FileRecord]) -> None:
        """Fetch what the directory lacks. It is not touched."""
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            local = [file for file in files if file.path in self._local]
            verdicts = pool.map(lambda file: self._is_present(transfer, file), local)
        present = {file.path for file, same in zip(local, verdicts, strict=True) if same}
        missing = [file for file in files if file.path not in present and file.kind != "dir"]
        self._batches += 1
        folder = self._staging / str(self._batches)
        try:
            folder.mkdir(parents=True)
            size, free = sum(file.size for file in missing), shutil.disk_usage(folder).free
            if size > free:
                raise DiskError(
                    f"restoring to {self._root} takes {size:,} bytes, and {free:,} are free; "
                    "use a larger volume"
                )
            fetch_files(transfer, missing, folder)
        except OSError as error:
            raise DiskError(f"cannot restore to {self._root}: {error}") from error
        self._staged |= {file.path: f"{folder}/{file.path}" for file in missing}

    def install(self, files: Sequence[FileRecord], evict: Iterable[str], *, share: bool) -> None:
        """`evict` names local paths that the framework must not find. Pointers arrive last."""
        folders = {parent for file in files for parent in parents(file.path)}
        folders |= {file.path for file in files if file.kind == "dir"}
        wanted = {file.path for file in files} | folders
        in_the_way = {path for path in folders if self._kind(path) not in (None, "dir")}
        in_the_way |= {f.path for f in files if f.path in self._staged and f.path in self._local}
        try:
            self._move_aside(in_the_way | (set(evict) - wanted))
            for folder in sorted(folders):
                (self._root / folder).mkdir(exist_ok=True)
                if share:
                    (self._root / folder).chmod(0o777)
            for file in sorted(files, key=lambda file: file.pointer):
                if file.path in self._staged:
                    os.rename(self._staged[file.path], f"{self._root}/{file.path}")
            unset = [file for file in files if not self._has_attributes(file, share=share)]
            set_attributes(unset, self._root, share=share)
        except OSError as error:
            raise DiskError(f"cannot restore to {self._root}: {error}") from error
        self.clear()

    def _kind(self, path: str) -> str | None:
        return self._local[path].kind if path in self._local else None

    def _has_attributes(self, file: FileRecord, *, share: bool) -> bool:
        if file.kind == "dir":
            return False
        if file.path in self._staged:
            return not share
        old = self._local[file.path]
        # Setting the attributes brings back a ctime that another machine left in the future.
        same = (old.mtime_ns, old.mode) == (file.mtime_ns, file.mode)
        return same and old.ctime_ns <= time.time_ns()

    def _is_present(self, transfer: Transfer, file: FileRecord) -> bool:
        entry = self._local[file.path]
        if entry.kind != file.kind or entry.size != file.size:
            return False
        if file.content is None:
            return entry.target == file.target
        try:
            return transfer.matches(self._root / file.path, file.content)
        except DiskError:
            return False

    def _move_aside(self, paths: set[str]) -> None:
        for path in sorted(paths):
            if paths.isdisjoint(parents(path)) and os.path.lexists(self._root / path):
                if self.aside is None:
                    (self._work_dir / "aside").mkdir(exist_ok=True)
                    stamp = time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime())
                    self.aside = Path(tempfile.mkdtemp(prefix=stamp, dir=self._work_dir / "aside"))
                (self.aside / path).parent.mkdir(parents=True, exist_ok=True)
                (self._root / path).rename(self.aside / path)
                self.moved.append(path)


def as_on_disk(root: Path, files: Iterable[FileRecord]) -> Tree:
    return {
        file.path: entry._replace(node=file.node)
        for file in files
        if not file.pointer and (entry := describe(f"{root}/{file.path}"))
    }
