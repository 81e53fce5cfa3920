"""The holder of a run's lock. Every change that it makes is one journal entry."""

import itertools
from collections.abc import Sequence

from piton.config import Keep
from piton.errors import DiskError, LockLostError
from piton.run import garbage
from piton.run.entry import (
    MAX_RECORD_BYTES,
    Checkpoint,
    Count,
    Entry,
    Group,
    LooseFiles,
    Record,
    Text,
)
from piton.run.journal import Journal
from piton.run.names import make_id
from piton.run.retention import retained

LOCK_KEY = ".lock"


class Beat(Record):
    holder: Text
    epoch: Count
    beat: Count
    lease: float


class Writer:
    """For one thread, except `beat`.

    A change that raises a StoreError is neither made nor lost: it stays pending, and `settle`,
    or the next change, sends the same bytes again.
    """

    def __init__(self, journal: Journal, takeover: Entry) -> None:
        self.journal = journal
        self.store = journal.store
        self.entry = takeover
        self._pending: Entry | None = takeover
        self._counter = itertools.count(1)
        self._beats = itertools.count(1)
        self._unproposed: set[str] = set()
        self._doomed: set[str] = set()

    def new_id(self, name: str) -> str:
        made = make_id(self.entry.epoch, next(self._counter), name)
        self._unproposed.add(made)
        return made

    def discard(self, owner_id: str) -> None:
        """Give an id up. One that was ever proposed is left alone: its entry may have landed."""
        if owner_id in self._unproposed:
            self._unproposed.remove(owner_id)
            self._doomed.add(owner_id)

    def may_add_to(self, owner_id: str) -> bool:
        """Whether one of this writer's ids is still alive, and no garbage."""
        return owner_id in self._unproposed or owner_id in self.entry.ids()

    def commit(
        self,
        checkpoints: Sequence[Checkpoint],
        *,
        keep: Keep | None = None,
        files: LooseFiles | None = None,
    ) -> None:
        """Make this the list of checkpoints, less those that `keep` lets go."""
        self.settle()
        group = self.entry.group and self.entry.group.model_copy(update={"round": None})
        files = files or self.entry.files
        kept = retained(checkpoints, keep)
        for dropped in {each.id for each in checkpoints} - {each.id for each in kept}:
            self.discard(dropped)
        self._change(checkpoints=kept, files=files, group=group)

    def roll_back(self, target: Checkpoint) -> None:
        """Make `target` the newest. Nothing is deleted."""
        self.settle()
        self.commit([*(each for each in self.entry.checkpoints if each.id != target.id), target])

    def announce(self, group: Group) -> None:
        self._change(group=group)

    def mark_ready(self) -> None:
        self.settle()
        if not self.entry.ready:
            self._change(ready=True)

    def release(self, *, finished: bool = False) -> None:
        self._change(state="finished" if finished else "released")

    def settle(self) -> None:
        """Raises LockLostError, for good, once another writer has taken the next number."""
        entry = self._pending
        if entry is None:
            return
        if not self.journal.append(entry):
            raise self._lost()
        self._doomed |= self.entry.ids() - entry.ids()
        self.entry, self._pending = entry, None
        self.journal.blank_behind(entry)

    def beat(self) -> None:
        """The journal is checked first, so that a fenced writer does not pass for the holder."""
        entry = self.entry
        later = self.journal.after(entry)
        if later and later.epoch != entry.epoch:
            raise self._lost(later)
        holder = entry.holder
        beat = Beat(
            holder=holder.name, epoch=entry.epoch, beat=next(self._beats), lease=holder.lease
        )
        self.store.put(LOCK_KEY, beat.encode())

    def find_orphans(self) -> None:
        """Add what earlier epochs left behind to the garbage."""
        self.settle()
        self._doomed |= garbage.orphans(self.store, self.entry, below_epoch=self.entry.epoch)
        garbage.delete_old_generations(self.store, self.entry)

    def collect_garbage(self) -> list[str]:
        deleted = sorted(self._doomed)
        for each in deleted:
            garbage.delete_id(self.store, each)
            self._doomed.remove(each)
        return deleted

    def _change(self, **changes: object) -> None:
        self.settle()
        entry = self.entry.model_copy(update={"sequence": self.entry.sequence + 1, **changes})
        if len(entry.encode()) > MAX_RECORD_BYTES:
            raise DiskError(f"{self.store.url} has too many checkpoints to list; set keep")
        self._unproposed -= entry.ids()
        self._pending = entry
        self.settle()

    def _lost(self, later: Entry | None = None) -> LockLostError:
        rival = later.holder.name if later else "another writer"
        return LockLostError(
            f"{self.store.url} was taken over by {rival}; give each job a URL of its own"
        )
