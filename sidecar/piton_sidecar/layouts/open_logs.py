"""Light files that stay open while the trainer saves. Whatever their names, they are logs."""

from piton_sidecar.formats.contents import CHANGING, OPEN
from piton_sidecar.layouts import names
from piton_sidecar.layouts.candidates import Directory
from piton_sidecar.layouts.saves import Save, Write


class OpenLogs:
    def __init__(self) -> None:
        self._open: dict[str, Write] = {}
        """The first write since each was opened."""

    def note(self, write: Write, directory: Directory) -> None:
        light = write.stat.size and not names.is_state(write.path, write.stat)
        if light and not write.label.root and directory.contents(write.path).flaw == OPEN:
            self._open.setdefault(write.path, write)

    def forget_closed(self, directory: Directory) -> None:
        self._open = {
            path: write
            for path, write in self._open.items()
            if directory.contents(path).flaw in (OPEN, CHANGING)
            and not names.is_state(path, directory.tree[path])
        }

    def open_before(self, save: Save) -> list[Write]:
        """Those that were opened before its weights, and that it still waits for."""
        return [
            write
            for write in self._open.values()
            if write.number < save.number and write.label.series not in save.frequent
        ]
