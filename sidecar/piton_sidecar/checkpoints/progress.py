"""What the status says of the checkpoint directory."""

import time

from piton_sidecar.checkpoints.loose import unstored
from piton_sidecar.checkpoints.observer import Observer, View
from piton_sidecar.checkpoints.saves import Save
from piton_sidecar.formats.checks import is_unreadable
from piton_sidecar.runtime.status import StatusReporter

STALL_SECONDS = 60.0
"""An incomplete checkpoint that has not changed for this long is reported."""


class Progress:
    def __init__(self, observer: Observer, status: StatusReporter) -> None:
        self._observer = observer
        self._status = status
        self._view: View | None = None
        self._complete_since: dict[tuple[str, int], float] = {}
        self._in_flight: set[tuple[str, int]] = set()
        self._unfinished: Save | None = None
        self._unfinished_since = self._begun = 0.0
        self.unreadable: str | None = None
        observer.on_view.append(self._see)

    def begin(self, saves: list[Save]) -> None:
        self._in_flight, self._begun = {save.identity for save in saves}, time.monotonic()

    def end(self, *, stored: bool) -> float:
        """Seconds since `begin`."""
        if stored:
            for identity in self._in_flight:
                self._complete_since.pop(identity, None)
        self._in_flight = set()
        return time.monotonic() - self._begun

    def _see(self, view: View) -> None:
        now = time.monotonic()
        if view is not self._view:
            self._view = view
            self._read(view, now)
        waited = now - min(self._complete_since.values(), default=now)
        self._status.update(pending_seconds=round(waited, 1))
        save = self._unfinished
        if self.unreadable:
            self._status.problem("disk", "Unreadable", self.unreadable)
        elif save and now - self._unfinished_since > STALL_SECONDS:
            message = f"{save.name} is not stored: {'; '.join(save.unit.problems[:3])}"
            self._status.problem("disk", "CheckpointIncomplete", message)
        else:
            self._status.resolve("disk")

    def _read(self, view: View, now: float) -> None:
        status, loose = self._status, unstored(self._observer, view)
        on_disk = {save.identity for save in view.saves} | self._in_flight
        for identity in self._complete_since.keys() - on_disk:
            del self._complete_since[identity]
            status.count("skipped")
        for save in view.saves:
            if not save.unit.problems and save.change != "grown":
                self._complete_since.setdefault(save.identity, now)
        last = next((save for save in reversed(view.saves) if not save.older), None)
        unfinished = last if last and last.unit.problems else None
        if not (unfinished and self._unfinished and unfinished.entries == self._unfinished.entries):
            self._unfinished_since = now
        self._unfinished = unfinished
        files = {**(last.entries if last else {}), **loose}
        self.unreadable = next(
            (
                f"{self._observer.root / path}: {flaw}"
                for path, entry in files.items()
                if entry.kind == "file"
                and is_unreadable(flaw := self._observer.evidence.flaw(path))
            ),
            None,
        )
        status.pending("checkpoints", sum(entry.size for entry in files.values()))
        status.update(layout=view.survey.layout)
        # A save begins as an empty directory, which does not yet show whose it is.
        if any(view.tree[path].kind != "dir" for unit in view.survey.units for path in unit.paths):
            status.warn("HeuristicLayout", view.survey.caveat)
