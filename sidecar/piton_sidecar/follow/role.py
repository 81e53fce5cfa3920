"""The follower's life: wait for a checkpoint, keep up, and flush its own samples."""

import threading
import time

from piton.store import CancelledError, Scope, open_store
from piton_sidecar.engine.chores import Chore
from piton_sidecar.engine.control import Control
from piton_sidecar.engine.mirrors import Mirrors
from piton_sidecar.engine.site import Site
from piton_sidecar.engine.state import Waiters, tell_resume
from piton_sidecar.follow.shelf import Shelf
from piton_sidecar.follow.tracker import POLL_SECONDS, Tracker
from piton_sidecar.inputs import fetch_inputs

LINGER_SECONDS = 10.0
"""How long a command may go on after `.finished`."""
_WAITERS_SECONDS = 0.2


class Following(Chore):
    topic = "following"

    def __init__(self, control: Control, tracker: Tracker, linger: float) -> None:
        super().__init__(control)
        self._tracker = tracker
        self._linger = linger
        self._scope = Scope()
        self._due = 0.0
        control.on_abort(self._scope.cancel)

    def poll(self) -> float:
        """Returns the seconds until the next."""
        if time.monotonic() >= self._due:
            began = time.monotonic()
            with self._scope.active():
                self._tracker.poll()
            self._due = began + POLL_SECONDS
        return max(0.0, self._due - time.monotonic())

    def step(self, *, thorough: bool, final: bool) -> float:
        delay = self.poll()
        finished_at = self._tracker.finished_at
        if finished_at is not None and time.monotonic() - finished_at >= self._linger:
            self.control.stop_trainer()
        return delay

    def stop(self) -> None:
        super().stop()
        self._scope.cancel()


class Follower:
    """A Role. `current` and the markers are in the site's state directory."""

    def __init__(self, site: Site, control: Control, *, linger: float = LINGER_SECONDS) -> None:
        self.store = open_store(site.job.storage)
        self._site = site
        self._control = control
        self._linger = linger
        self._shelf: Shelf | None = None
        self._following: Following | None = None
        self._mirrors: list[Chore] = []

    def start(self) -> None:
        scope = Scope()
        self._control.on_abort(scope.cancel)
        try:
            with scope.active():
                self._start()
        except CancelledError:
            self._control.check()
            raise

    def run(self) -> None:
        control, news = self._control, threading.Event()
        control.on_news(news.set)
        waiters = Waiters(self._site.state_dir, self._mirrors)
        while control.trainer_running:
            control.check()
            if waiters.take():
                waiters.answer()
            news.wait(_WAITERS_SECONDS)
            news.clear()
        control.board.update(phase="Flushing")
        if self._following:
            self._following.stop()
        for chore in self._mirrors:
            chore.finish()
        control.board.resolve(Following.topic)
        control.board.update(phase="Stored")

    def close(self) -> None:
        for chore in self._mirrors:
            chore.stop()
        if self._following:
            self._following.join(timeout=5)
        if self._shelf:
            self._shelf.close()

    def _start(self) -> None:
        site, control, job = self._site, self._control, self._site.job
        control.board.update(node_rank=site.rank, writer="absent")
        site.make_directories()
        include = job.checkpoints.include if job.checkpoints else []
        self._shelf = Shelf(self.store, site.state_dir, include, share=site.open_permissions)
        if not site.session().started:
            inputs = [(item.url, site.local(item.path)) for item in job.inputs]
            control.persist("inputs", lambda: fetch_inputs(job.storage, inputs))
            tell_resume(site.state_dir, "fresh")
        tracker = Tracker(self.store, self._shelf, site.state_dir, control.board)
        self._following = Following(control, tracker, self._linger)
        control.board.update(phase="Restoring")
        self._await_first_checkpoint(tracker, self._following)
        site.save_session("follower", started=True)
        mirrors = Mirrors(site, control, self.store, origin=site.holder.token[:8])
        self._mirrors = mirrors.of_directories()
        for chore in (self._following, *self._mirrors):
            chore.start()
        control.board.update(phase="Running")

    def _await_first_checkpoint(self, tracker: Tracker, following: Following) -> None:
        control = self._control
        while True:
            delay = control.persist("store", following.poll)
            if tracker.current or tracker.finished_at is not None:
                control.board.resolve("first checkpoint")
                return
            control.board.problem(
                "first checkpoint",
                "WaitingForCheckpoint",
                f"waiting for the first checkpoint of {self.store.url}; "
                f"its trainer is {tracker.life}",
            )
            control.sleep(delay)
