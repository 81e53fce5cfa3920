"""Making the checkpoint directory what the trainer should resume from."""

import posixpath
import time
from collections.abc import Callable, Sequence

from piton.errors import DamagedError, NotFoundError
from piton.run import Checkpoint, Entry, FileRecord, Journal, load_files
from piton.run.manifest import overlay
from piton.run.names import unescape
from piton.run.restore import Contents, load_contents
from piton.transfer import Transfer
from piton_sidecar.checkpoints.ledger import Held, Ledger
from piton_sidecar.checkpoints.observer import View
from piton_sidecar.checkpoints.placement import Placement, as_on_disk
from piton_sidecar.checkpoints.saves import entries_of, mtimes
from piton_sidecar.checkpoints.station import Station
from piton_sidecar.layouts.model import Unit
from piton_sidecar.layouts.names import is_state
from piton_sidecar.layouts.saves import FIXED


def resume_path(root: str, contents: Contents) -> str:
    """The checkpoint's file or directory. For a group of sibling files, the one they are in."""
    name = unescape(contents.checkpoint.name)
    paths = [file.path for file in contents.files[contents.checkpoint.id] if not file.pointer]
    if name not in paths:
        name = posixpath.commonpath([posixpath.dirname(path) for path in paths] or [""])
    return posixpath.normpath(posixpath.join(root, name))


class Restorer:
    """`stage` as often as damage requires, then `stage_loose`, then `install`."""

    def __init__(
        self, station: Station, select: Callable[[FileRecord], bool] = lambda file: True
    ) -> None:
        self._observer, self._status = station.observer, station.status
        self._transfer, self._select = station.transfer, select
        self._view: View = station.observer.look(fresh=True)
        self._placement = Placement(station.observer.root, station.work_dir, self._view.tree)
        self._contents: Contents | None = None
        self._names: dict[str, str] = {}
        self._files: list[FileRecord] = []
        self._loose: list[FileRecord] = []
        self.damaged_loose: list[str] = []

    def stage(self, transfer: Transfer, entry: Entry, checkpoint: Checkpoint) -> Checkpoint:
        self._placement.clear()
        self._contents, self._files = None, []
        contents = load_contents(transfer.store, entry, checkpoint)
        files = list(filter(self._select, contents.merged()))
        self._placement.stage(transfer, files)
        self._contents, self._files = contents, files
        self._names = {each.id: unescape(each.name) for each in entry.checkpoints}
        return checkpoint

    def stage_loose(self, journal: Journal, entry: Entry | None = None) -> None:
        """These have no earlier version to fall back to, so a damaged one is left out, loudly."""
        entry, taken = entry or journal.newest(), {file.path for file in self._files}
        while entry and entry.files:
            self._loose, self.damaged_loose = [], []
            try:
                merged = overlay(load_files(journal.store, entry.files), self._files)
            except (NotFoundError, DamagedError) as error:
                self.damaged_loose.append(str(error))
            else:
                self._stage_what_is_whole([file for file in merged if file.path not in taken])
            # A running writer may have replaced them meanwhile, which is not damage.
            later = journal.after(entry) if self.damaged_loose else None
            entry = later if later and later.files != entry.files else None

    def install(self, ledger: Ledger, *, own_run: bool, share: bool = False) -> None:
        """Also fills the ledger, so that what is on disk now is not taken for a new save."""
        root, contents = self._observer.root, self._contents
        left = [unit for unit in self._view.survey.units if self._is_harmless(unit)]
        evict = {
            path
            for unit in self._view.survey.units
            if unit not in left
            for path in unit.paths
            # With fixed names it is the whole directory, which may hold a user's notes.
            if unit.name != FIXED or is_state(path, self._view.tree[path])
        }
        self._placement.install(
            [*self._loose, *self._files], evict | self._view.survey.pointers, share=share
        )
        if self.damaged_loose:
            message = f"files outside the checkpoints were not restored: {self.damaged_loose[0]}"
            self._status.warn("FilesDamaged", message)
        if aside := self._placement.aside:
            moved = self._placement.moved
            names = ", ".join(moved[:3]) + (f" and {len(moved) - 3} more" if moved[3:] else "")
            message = f"moved {names} to {aside}, as the restored checkpoint differs"
            self._status.warn("MovedAside", message)
        known = self._observer.ledger.units
        ledger.units = {
            unit.name: Held(
                entries_of(unit, self._view.tree),
                known[unit.name].id if unit.name in known else None,
            )
            for unit in left
        }
        ledger.loose = as_on_disk(root, self._loose)
        if contents:
            for owner_id, files in contents.files.items():
                entries = as_on_disk(root, filter(self._select, files))
                pointers = [file.path for file in files if file.pointer]
                held = Held(entries, owner_id if own_run else None, pointers=pointers)
                ledger.units[self._names[owner_id]] = held
            ledger.newest_name = self._names[contents.checkpoint.id]
            restored = ledger.units[ledger.newest_name].entries.values()
            # A volume may come from a machine whose clock is ahead. No new save is older.
            ledger.newest_ns = min(max((e.ctime_ns for e in restored), default=0), time.time_ns())
        ledger.restored = ledger.loose | as_on_disk(root, self._files)

    def resume_path(self) -> str | None:
        return resume_path(self._observer.settings.path, self._contents) if self._contents else None

    def close(self) -> None:
        self._placement.clear()

    def _own_files(self) -> Sequence[FileRecord]:
        return self._contents.files[self._contents.checkpoint.id] if self._contents else ()

    def _stage_what_is_whole(self, files: Sequence[FileRecord]) -> None:
        try:
            self._placement.stage(self._transfer, files)
        except (NotFoundError, DamagedError) as error:
            if len(files) == 1:
                self.damaged_loose.append(str(error))
            else:
                self._stage_what_is_whole(files[: len(files) // 2])
                self._stage_what_is_whole(files[len(files) // 2 :])
        else:
            self._loose += files

    def _is_harmless(self, unit: Unit) -> bool:
        """Complete, and older by step and by mtime, so that no framework would prefer it."""
        step = self._contents.checkpoint.step if self._contents else None
        if unit.problems or step is None or unit.step is None or unit.step >= step:
            return False
        if not unit.paths.isdisjoint(file.path for file in self._files):
            return False
        restored = max((file.mtime_ns for file in self._own_files()), default=0)
        return max(mtimes(entries_of(unit, self._view.tree))) <= min(restored, time.time_ns())
