"""What the commands that work on a run once have in common."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from piton.errors import NotFoundError
from piton.run import Checkpoint, Entry, Journal, Writer
from piton.run.choice import matching, select
from piton.run.journal import entry_key
from piton.run.writer import LOCK_KEY
from piton.store import Store, open_store
from piton.transfer import Transfer
from piton_sidecar.cli.exits import NoCheckpointError
from piton_sidecar.cli.options import storage_at
from piton_sidecar.cli.workspace import local_holder
from piton_sidecar.foreign import adoption_hint
from piton_sidecar.runtime.control import Control, StoppedError
from piton_sidecar.runtime.lease import PROBE_KEY, Lease, probe
from piton_sidecar.runtime.signals import catch

LEASE = 10.0
_LEASES_TO_DEATH = 3


class RunClient:
    """Ctrl-C cancels the requests in flight, and the work unwinds through its own clean-up."""

    def __init__(self, url: str, *, allow_unfenced: bool | None = None) -> None:
        self.storage = storage_at(url, allow_unfenced=allow_unfenced)
        self.store: Store = open_store(self.storage)
        self.journal = Journal(self.store)
        self.control = Control(patience=0)
        catch((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), self._stop)

    def newest(self) -> Entry:
        entry = self.control.retry("store", self.journal.newest)
        if entry is None:
            hint = self.hint() or "; check the URL"
            raise NoCheckpointError(f"there is no run at {self.store.url}{hint}")
        return entry

    def select(self, entry: Entry, wanted: str) -> Checkpoint:
        chosen = select(entry, wanted, self.store.url)
        if (count := len(matching(entry, wanted))) > 1:
            self.control.status.warn(
                "SeveralMatches",
                f"{count} checkpoints match {wanted!r}, and {chosen.id} is the newest of them; "
                "for another, give its id or step from `piton ls`",
            )
        return chosen

    def hint(self) -> str:
        """What to add to the news that there is no checkpoint."""
        entry = self.control.retry("store", self.journal.newest)
        if entry and entry.unconfirmed:
            return ", only an unconfirmed snapshot; `piton ls --all` shows it"
        hint = self.control.retry("store", lambda: adoption_hint(self.store))
        return hint and f", but {hint}"

    @contextmanager
    def locked(self, what: str) -> Iterator[Writer]:
        """The run is left as it was found, finished or not, unless its newest has changed."""
        journal = probe(self.control, self.store, self.storage)
        holder = local_holder(what, LEASE)
        dead = self.control.retry("store", self._long_dead_holder)
        lease = Lease(self.control, journal, holder, dead_token=dead, wait_for_live_holder=False)
        before = lease.previous
        try:
            yield lease.writer
        except BaseException:
            lease.abandon()
            raise
        unchanged = before is not None and before.newest == lease.writer.entry.newest
        lease.release(finished=unchanged and before is not None and before.state == "finished")

    def transfer(self) -> Transfer:
        transfer = Transfer(self.store)
        self.control.on_abort(transfer.cancel)
        return transfer

    def last_heard(self, entry: Entry) -> float:
        """When the lock's holder last wrote, by the store's clock."""
        times = [self.store.stat(entry_key(entry.sequence)).modified]
        with suppress(NotFoundError):
            times.append(self.store.stat(LOCK_KEY).modified)
        return max(times)

    def _long_dead_holder(self) -> str | None:
        """Both times are the store's own. A wrong guess is safe, since the journal fences."""
        if (entry := self.journal.newest()) is None or entry.state != "held":
            return None
        self.store.put(PROBE_KEY, b"")
        silence = self.store.stat(PROBE_KEY).modified - self.last_heard(entry)
        return entry.holder.token if silence > _LEASES_TO_DEATH * entry.holder.lease + 1 else None

    def _stop(self, number: int, _frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        self.control.abort(StoppedError(f"stopped by {signal.Signals(number).name}"))
