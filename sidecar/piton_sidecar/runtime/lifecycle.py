"""The life of a sidecar, as one state machine.

    Starting -> WaitingForLock -> WaitingForNodes -> Restoring -> Running -> Flushing -> Stored

A phase with nothing to do is skipped. While a group starts, it may go back and forth between the
lock, the nodes and the restore. Any phase can end in Failed.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from piton.store import Store
from piton_sidecar.contract import Phase

if TYPE_CHECKING:
    from piton_sidecar.runtime.control import Control

_PREPARING: set[Phase] = {"WaitingForLock", "WaitingForNodes", "Restoring"}
_NEXT: dict[Phase, set[Phase]] = {
    "Starting": {*_PREPARING, "Running", "Stored"},
    "WaitingForLock": {*_PREPARING, "Running", "Stored"},
    "WaitingForNodes": {*_PREPARING, "Running", "Stored"},
    "Restoring": {*_PREPARING, "Running", "Stored"},
    # Nothing may be restored once the trainer can be running.
    "Running": {"Flushing", "Stored"},
    "Flushing": {"Stored"},
    "Stored": set(),
    "Failed": set(),
}


def next_phase(current: Phase, wanted: Phase) -> Phase:
    if wanted not in (current, "Failed", *_NEXT[current]):
        raise RuntimeError(f"a sidecar cannot go from {current} to {wanted}")
    return wanted


class Role(ABC):
    """What one sidecar does in each phase. Call `start`, then `run`, and always `close`."""

    store: Store
    control: "Control"

    def start(self) -> None:
        """Return when the trainer may start."""
        self.prepare()
        self.control.enter("Running")

    def run(self) -> None:
        """Work until the trainer has ended and all is stored, or raise."""
        while self.control.trainer_running:
            self.tick()
        self.control.enter("Flushing")
        self.flush()

    @abstractmethod
    def prepare(self) -> None:
        """Take the lock, meet the other nodes, and restore."""

    @abstractmethod
    def tick(self) -> None:
        """Do one piece of work, or rest for a moment."""

    @abstractmethod
    def flush(self) -> None:
        """Store what the trainer has left."""

    @abstractmethod
    def close(self) -> None:
        """It does not raise."""
