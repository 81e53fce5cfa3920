"""How the checkpoints on disk relate to the stored ones."""

from collections.abc import Sequence
from contextlib import suppress

from piton.errors import DamagedError, DiskError, NotFoundError
from piton.run import Checkpoint, Writer, load_files
from piton.run.retention import retained
from piton_sidecar.checkpoints.observer import View
from piton_sidecar.checkpoints.saves import Save, differs, place
from piton_sidecar.checkpoints.station import Station
from piton_sidecar.checkpoints.uploader import Uploaded, describe_unit


class Lineage:
    def __init__(self, station: Station, writer: Writer) -> None:
        self._observer, self._transfer = station.observer, station.transfer
        self._writer = writer

    def stored_id(self, name: str) -> str | None:
        held = self._observer.ledger.units.get(name)
        return held.id if held and self._writer.entry.find(held.id) else None

    def revised_id(self, save: Save) -> str | None:
        """The stored checkpoint of which this is a fuller form. A name saved again is new."""
        stored = self._writer.entry.find(self.stored_id(save.name))
        if stored is None or save.change == "grown":
            return stored.id if stored else None
        old = self._observer.ledger.units[save.name].entries
        if not old.keys() <= save.entries.keys():
            return None
        changed = {path for path, entry in old.items() if differs(save.entries[path], entry)}
        if any(save.entries[path].size != old[path].size for path in changed):
            return None
        with suppress(NotFoundError, DamagedError, DiskError):
            contents = {file.path: file.content for file in load_files(self._writer.store, stored)}
            for path in changed:
                content = contents.get(path)
                if not (content and self._transfer.matches(self._observer.root / path, content)):
                    return None
            return stored.id
        return None

    def only_ctime_moved(self, save: Save) -> bool:
        old = self._observer.ledger.units[save.name].entries
        return save.change == "changed" and all(
            path in old and entry.version == old[path].version
            for path, entry in save.entries.items()
        )

    def arrange(
        self, saves: Sequence[Save], uploads: Sequence[Uploaded], view: View, revises: str | None
    ) -> list[Checkpoint]:
        """The journal's next list, with the last of `saves` and, before it, those it needs."""
        listed, save, upload = list(self._writer.entry.checkpoints), saves[-1], uploads[-1]
        ids = {name: self.stored_id(name) for name in upload.unit.needs}
        ids |= {each.unit.name: each.checkpoint.id for each in uploads[:-1]}
        needs = tuple(found for name, found in ids.items() if found and name != save.name)
        added = upload.checkpoint.model_copy(update={"needs": needs})
        listed = place(listed, added, before=self._later_ids(save, view), replaces=revises)
        for each, needed in zip(saves[:-1], uploads[:-1], strict=True):
            before = {added.id, *self._later_ids(each, view)}
            listed = place(listed, needed.checkpoint, before=before, replaces=None)
        return listed

    def _later_ids(self, save: Save, view: View) -> set[str]:
        newest = self._writer.entry.newest
        if not (save.older and newest):
            return set()
        names = [unit.name for unit in view.survey.units]
        later = map(self.stored_id, names[names.index(save.name) + 1 :])
        return {newest.id, *filter(None, later)}

    def is_wanted(self, save: Save, view: View) -> bool:
        """Whether retention would keep it."""
        if self.stored_id(save.name):
            return True
        owner_id = "000000-000000-_"
        trial = describe_unit(save.unit, owner_id, f"manifests/{owner_id}/{'0' * 32}.json", 0)
        before = self._later_ids(save, view)
        listed = place(self._writer.entry.checkpoints, trial, before=before, replaces=None)
        return trial in retained(listed, self._observer.settings.keep)
