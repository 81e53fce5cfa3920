"""What the commands that work on a run once have in common."""

import copy
import signal
import time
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
from piton_sidecar.cli.discovery import find_runs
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
        if entry is None and (runs := find_runs(self.store, self.control, glance=True)):
            url = self.store.url
            return f"; it is a prefix of runs, such as {runs[0][:-1]}: see `piton runs {url}`"
        hint = self.control.retry("store", lambda: adoption_hint(self.store))
        return hint and f", but {hint}"

    def below(self, folder: str) -> "RunClient":
        """For the run in a folder below this URL."""
        client, url = copy.copy(self), f"{self.store.url}/{folder}".rstrip("/")
        client.storage = self.storage.model_copy(update={"url": url})
        client.store = open_store(client.storage)
        client.journal = Journal(client.store)
        return client

    def take_lock(self, what: str) -> Lease:
        journal = probe(self.control, self.store, self.storage)
        holder = local_holder(what, LEASE)
        dead = self.control.retry("store", self._long_dead_holder)
        return Lease(self.control, journal, holder, dead_token=dead, wait_for_live_holder=False)

    @contextmanager
    def locked(self, what: str) -> Iterator[Writer]:
        """The run is left as it was found, finished or not, unless its newest has changed."""
        lease = self.take_lock(what)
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

    def seems_dead(self, entry: Entry) -> bool:
        """For display only, since it compares the store's clock with this machine's."""
        return entry.state == "held" and time.time() - self.last_heard(entry) > entry.holder.lease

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
