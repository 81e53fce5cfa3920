"""A real directory on a virtual clock, watched by the least that an engine does."""

import os
import shutil

from piton.config import Layout
from piton_sidecar.disk.tree import scan
from piton_sidecar.layouts import Context, DiskEvidence, survey

_EPOCH_NS = 1_600_000_000 * 10**9


class Scene:
    def __init__(self, root, nodes=1, **layout):
        root.mkdir(parents=True, exist_ok=True)
        self.root, self.nodes, self.now = root, nodes, 0.0
        self.layout = Layout.model_validate(layout)
        self.evidence = DiskEvidence(root, clock=lambda: self.now)
        self.history, self.stored, self.remote = [], {}, {}
        self.found = None

    def write(self, path, content=b"", *, after=0.01):
        """In place, as `open(path, "wb")` does."""
        self.now += after
        target = self.root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
        os.utime(target, ns=(self._mtime_ns(),) * 2)

    def link(self, path, target):
        self.now += 0.01
        (self.root / path).symlink_to(target)
        os.utime(self.root / path, ns=(self._mtime_ns(),) * 2, follow_symlinks=False)

    def rename(self, source, target):
        (self.root / source).rename(self.root / target)

    def remove(self, path):
        target = self.root / path
        shutil.rmtree(target) if target.is_dir() and not target.is_symlink() else target.unlink()

    def tree(self):
        return self.remote | scan(self.root)

    def look(self, trainer="running"):
        """The units by name."""
        self.evidence.update(self.tree(), trainer_running=trainer != "unwatched")
        context = Context(trainer, self.history[-3:], self.stored, self.nodes)
        self.found = survey(self.evidence, self.layout, context)
        return {unit.name: unit for unit in self.found.units}

    def rest(self, seconds):
        self.look()
        self.now += seconds

    def newest(self, trainer="running"):
        complete = [unit for unit in self.look(trainer).values() if not unit.problems]
        return complete[-1] if complete else None

    def commit(self, trainer="running"):
        """The unit that is stored by this look, if any."""
        unit = self.newest(trainer)
        if unit is None:
            return None
        entries = {path: self.evidence.tree[path] for path in unit.paths}
        if _versions(entries) == _versions(self.stored.get(unit.name, {})):
            return None
        self.stored[unit.name] = entries
        self.history.append(unit.shape)
        return unit

    def save(self, files):
        """Write the files in order, looking after each, and then train for a minute."""
        for path, content in files.items():
            self.write(path, content)
            self.look()
        self.rest(60)
        return self.commit()

    def why_not(self, name, trainer="running"):
        return "; ".join(self.look(trainer)[name].problems)

    def _mtime_ns(self):
        return _EPOCH_NS + round(self.now * 1e9)


def _versions(entries):
    return {path: entry.version for path, entry in entries.items()}
