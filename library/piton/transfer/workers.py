"""Running the parts of a transfer side by side."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from piton.store.cancel import Scope, current_scope
from piton.transfer.limits import Concurrency
from piton.transfer.meter import Meter, meter

_LARGE = 2**20


class Task(NamedTuple):
    size: int
    run: Callable[[], None]


class Workers:
    """Threads live for one call only, so an idle process has none and a fork inherits none."""

    def __init__(self, concurrency: Concurrency) -> None:
        self.scope = Scope()
        self._concurrency = concurrency

    def run(self, tasks: Iterable[Task], *, report: bool = True) -> None:
        """Return when all are done. The first failure cancels the rest, and is raised."""
        scope = Scope(self.scope, current_scope())
        scope.check()
        queue = deque(tasks)
        with (meter if report else Meter()).expecting(sum(task.size for task in queue)) as advance:
            self._run(_Batch(scope, advance), queue)

    def _run(self, batch: "_Batch", queue: deque[Task]) -> None:
        if not self._concurrency.requests or len(queue) <= 1:
            batch.work(queue)
        else:
            large = deque(task for task in queue if task.size >= _LARGE)
            small = deque(task for task in queue if task.size < _LARGE)
            streams = min(len(large), self._concurrency.streams)
            others = min(len(small), self._concurrency.requests - streams)
            batch.work_in_threads([(large, small)] * streams + [(small,)] * others)
        if batch.errors:
            raise batch.errors[0]


class _Batch:
    def __init__(self, scope: Scope, progress: Callable[[int], None]) -> None:
        self.scope = scope
        self.errors: list[BaseException] = []
        self._progress = progress

    def work_in_threads(self, assignments: Iterable[tuple[deque[Task], ...]]) -> None:
        threads = []
        try:
            for queues in assignments:
                thread = threading.Thread(target=self.work, args=queues, name="piton-transfer")
                thread.start()
                threads.append(thread)
            for thread in threads:
                thread.join()
        except BaseException:
            self.scope.cancel()
            for thread in threads:
                thread.join()
            raise

    def work(self, *queues: deque[Task]) -> None:
        try:
            with self.scope.active():
                for queue in queues:
                    self._drain(queue)
        except BaseException as error:
            self.errors.append(error)
            self.scope.cancel()

    def _drain(self, queue: deque[Task]) -> None:
        while True:
            try:
                task = queue.popleft()
            except IndexError:
                return
            self.scope.check()
            task.run()
            self._progress(task.size)
