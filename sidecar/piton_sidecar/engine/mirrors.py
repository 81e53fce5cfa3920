"""The chores that mirror samples and logs."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from piton.config import Logs, Samples
from piton.store import Store
from piton_sidecar.disk.tree import Tree
from piton_sidecar.disk.watch import Watcher
from piton_sidecar.engine.chores import Chore
from piton_sidecar.engine.control import Control
from piton_sidecar.engine.site import Site
from piton_sidecar.mirror import Mirror


class MirrorChore(Chore):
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
            self.control.board.pending(self.topic, self._mirror.pending_bytes)
        if thorough:
            self.wake()  # Files that are still open get their turn in the next pass.
            return None
        return delay


class DirectoryChore(MirrorChore):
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
    """Makes the mirror chores of one node."""

    def __init__(
        self,
        site: Site,
        control: Control,
        store: Store,
        *,
        origin: str,
        should_yield: Callable[[], bool] = lambda: False,
    ) -> None:
        self._site = site
        self._control = control
        self._store = store
        self._origin = origin
        self._should_yield = should_yield

    def of_directories(self) -> list[Chore]:
        job, chores = self._site.job, list[Chore]()
        sections: list[Samples | Logs | None] = [job.samples, job.logs]
        for settings in filter(None, sections):
            topic = _prefix(settings)
            mirror = self._mirror(settings, topic, self._origin)
            chores.append(
                DirectoryChore(self._control, topic, mirror, self._site.local(settings.path))
            )
        return chores

    def among_checkpoints(self, path: str) -> MirrorChore:
        """For the logs that a framework writes beside its checkpoints."""
        mirror = self._mirror(Logs(path=path), "checkpoint-logs", f"{self._origin}-checkpoints")
        return MirrorChore(self._control, "logs among checkpoints", mirror)

    def _mirror(self, settings: Samples | Logs, name: str, origin: str) -> Mirror:
        site = self._site
        kind = "follower" if site.job.role == "Follower" else "node"
        return Mirror(
            self._store,
            settings,
            site.local(settings.path),
            prefix=_prefix(settings),
            node=f"{kind}-{site.rank}",
            origin=origin,
            work_dir=site.work_dir / name,
            should_yield=self._should_yield,
        )


def _prefix(settings: Samples | Logs) -> Literal["samples", "logs"]:
    return "samples" if isinstance(settings, Samples) else "logs"
