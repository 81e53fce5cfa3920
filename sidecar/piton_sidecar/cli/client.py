"""What the commands that work on a run once have in common."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from piton.run import Entry, Journal, Writer
from piton.store import Store, open_store
from piton.transfer import Transfer
from piton_sidecar.cli.exits import NoCheckpointError
from piton_sidecar.cli.options import storage_at
from piton_sidecar.cli.workspace import local_holder
from piton_sidecar.foreign import adoption_hint
from piton_sidecar.runtime.control import Control, StoppedError
from piton_sidecar.runtime.lease import Lease, probe
from piton_sidecar.runtime.signals import catch

LEASE = 10.0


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

    def hint(self) -> str:
        """What to add to the news that there is no checkpoint."""
        hint = self.control.retry("store", lambda: adoption_hint(self.store))
        return hint and f", but {hint}"

    @contextmanager
    def locked(self, what: str) -> Iterator[Writer]:
        """The run is left as it was found, finished or not, unless its newest has changed."""
        journal = probe(self.control, self.store, self.storage)
        holder = local_holder(what, LEASE)
        lease = Lease(self.control, journal, holder, wait_for_live_holder=False)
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

    def _stop(self, number: int, _frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        self.control.abort(StoppedError(f"stopped by {signal.Signals(number).name}"))
