"""Running the parts of a transfer side by side."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from piton.errors import PitonError
from piton.store.cancel import Scope, current_scope
from piton.store.parallel import run_parallel
from piton.transfer.limits import Concurrency
from piton.transfer.meter import Meter, meter

_LARGE = 2**20


class Task(NamedTuple):
    size: int
    run: Callable[[], None]


class Workers:
    def __init__(self, concurrency: Concurrency) -> None:
        self.scope = Scope()
        self._concurrency = concurrency

    def run(self, tasks: Iterable[Task], *, on_loops: bool, report: bool = True) -> None:
        """Return when all are done. The first failure cancels the rest, and is raised.

        `on_loops` is for tasks that wait on the network. Others get a thread each.
        """
        scope, limits = Scope(self.scope, current_scope()), self._concurrency
        scope.check()
        tasks = list(tasks)
        size = sum(task.size for task in tasks)
        with scope.active(), (meter if report else Meter()).expecting(size) as advance:

            def run(task: Task) -> None:
                task.run()
                advance(task.size)

            large = [partial(run, task) for task in tasks if task.size >= _LARGE]
            small = [partial(run, task) for task in tasks if task.size < _LARGE]
            streams = min(len(large), limits.streams)
            queues = [(large, streams), (small, max(1, limits.requests - streams))]
            if limits.requests <= 1:
                queues = [([partial(run, task) for task in tasks], 1)]
            try:
                run_parallel(queues, loops=limits.loops if on_loops else 0)
            except MemoryError:
                raise PitonError(
                    "the transfer ran out of memory; raise the process's limit (ulimit -v)"
                ) from None
