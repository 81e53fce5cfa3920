"""The workers that mirror samples and logs."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from piton.config import Logs, Samples
from piton.store import Store
from piton_sidecar.disk.tree import Tree
from piton_sidecar.disk.watch import Watcher
from piton_sidecar.mirror import Mirror
from piton_sidecar.runtime.control import Control
from piton_sidecar.runtime.node_config import NodeConfig
from piton_sidecar.runtime.workers import Worker


class MirrorWorker(Worker):
    """Mirrors the tree that it was last shown."""

    def __init__(self, control: Control, topic: str, mirror: Mirror) -> None:
        super().__init__(control)
        self.topic = topic
        self._mirror = mirror
        self._tree: Tree = {}

    def show(self, tree: Tree) -> None:
        if tree != self._tree:
            self._tree = tree
            self.wake()

    def step(self, *, thorough: bool, final: bool) -> float | None:
        try:
            delay = self._mirror.sync(self._tree, flush=thorough, final=final)
        finally:
            self.control.status.pending(self.topic, self._mirror.pending_bytes)
        if thorough:
            self.wake()  # Files that are still open get their turn in the next pass.
            return None
        return delay


class DirectoryWorker(MirrorWorker):
    """Mirrors a directory that it watches itself."""

    def __init__(self, control: Control, topic: str, mirror: Mirror, directory: Path) -> None:
        super().__init__(control, topic, mirror)
        self._watcher = Watcher(directory)

    def step(self, *, thorough: bool, final: bool) -> float | None:
        self._tree = self._watcher.tree(fresh=thorough)
        return super().step(thorough=thorough, final=final)

    def wait(self, timeout: float) -> None:
        self._watcher.wait(timeout)

    def wake(self) -> None:
        super().wake()
        self._watcher.wake()


class Mirrors:
    """Makes the mirror workers of one node."""

    def __init__(
        self,
        config: NodeConfig,
        control: Control,
        store: Store,
        *,
        origin: str,
        should_yield: Callable[[], bool] = lambda: False,
    ) -> None:
        self._config = config
        self._control = control
        self._store = store
        self._origin = origin
        self._should_yield = should_yield

    def of_directories(self) -> list[Worker]:
        job, workers = self._config.job, list[Worker]()
        sections: list[Samples | Logs | None] = [job.samples, job.logs]
        for settings in filter(None, sections):
            topic = _prefix(settings)
            mirror = self._mirror(settings, topic, self._origin)
            workers.append(
                DirectoryWorker(self._control, topic, mirror, self._config.local(settings.path))
            )
        return workers

    def among_checkpoints(self, path: str) -> MirrorWorker:
        """For the logs that a framework writes beside its checkpoints."""
        mirror = self._mirror(Logs(path=path), "checkpoint-logs", f"{self._origin}-checkpoints")
        return MirrorWorker(self._control, "logs among checkpoints", mirror)

    def _mirror(self, settings: Samples | Logs, name: str, origin: str) -> Mirror:
        config = self._config
        kind = "follower" if config.job.role == "Follower" else "node"
        return Mirror(
            self._store,
            settings,
            config.local(settings.path),
            prefix=_prefix(settings),
            node=f"{kind}-{config.rank}",
            origin=origin,
            work_dir=config.work_dir / name,
            should_yield=self._should_yield,
        )


def _prefix(settings: Samples | Logs) -> Literal["samples", "logs"]:
    return "samples" if isinstance(settings, Samples) else "logs"
