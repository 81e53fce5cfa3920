"""The worker that keeps `checkpoints.publish` at the newest commit."""

from contextlib import suppress

from piton.coach_protocol.publisher import Publisher
from piton.errors import NotFoundError, PitonError
from piton.run import Writer, load_files
from piton.store import Store
from piton_sidecar.runtime.control import Control
from piton_sidecar.runtime.workers import Worker


class Publishing(Worker):
    topic = "publish"

    def __init__(self, control: Control, writer: Writer, target: Store) -> None:
        super().__init__(control)
        self._writer = writer
        self._publisher = Publisher(writer.store, target, lease=writer.entry.holder.lease)
        self._published: str | None = None
        control.on_abort(self._publisher.cancel)

    def step(self, *, thorough: bool, final: bool) -> None:
        while (newest := self._writer.entry.newest) and newest.manifest != self._published:
            try:
                self._publisher.publish(load_files(self._writer.store, newest))
            except NotFoundError:
                if newest == self._writer.entry.newest:
                    raise
            else:
                self._published = newest.manifest

    def conclude(self, *, finished: bool) -> None:
        if finished:
            self.control.retry(self.topic, self._publisher.finish)
        else:
            with suppress(PitonError):
                self._publisher.close()
