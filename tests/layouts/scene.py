"""A real directory on a virtual clock, watched by a timeline."""

import copy
import os
import shutil

from piton.config import Layout
from piton_sidecar.disk.tree import scan
from piton_sidecar.formats.inspector import DiskInspector
from piton_sidecar.layouts.baseline import Baseline
from piton_sidecar.layouts.timeline import Timeline

_EPOCH_NS = 1_600_000_000 * 10**9


class Scene:
    def __init__(self, root, nodes=1, history=None, **layout):
        root.mkdir(parents=True, exist_ok=True)
        self.root, self.now = root, 0.0
        self.layout, self.inspector = Layout.model_validate(layout), DiskInspector(root)
        self.stored = set()
        baseline = Baseline(is_stored=lambda path, stat: (path, stat.version) in self.stored)
        self.timeline = Timeline(
            self.layout, self.inspector, baseline=baseline, history=history, nodes=nodes
        )
        self.look()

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
        """A ctime cannot be set, so it is taken to be the mtime."""
        return {
            p: s._replace(ctime_ns=min(s.mtime_ns, s.ctime_ns)) for p, s in scan(self.root).items()
        }

    def look(self, trainer="running"):
        """The timeline. For a trainer that is not running, it is a copy, and the scene goes on."""
        timeline = self.timeline
        if trainer == "unwatched":
            timeline = Timeline(self.layout, self.inspector, any_files_count=True)
        elif trainer != "running":
            shared = (self.inspector, self.layout, timeline.tracker.labeller.rules)
            timeline = copy.deepcopy(timeline, {id(each): each for each in shared})
        timeline.observe(self.tree(), self.now, trainer)
        return timeline

    def rest(self, seconds):
        self.look()
        self.now += seconds

    def newest(self, trainer="running"):
        """The newest complete save that is still on the disk."""
        timeline = self.look(trainer)
        saves = [*timeline.unstored(), *filter(None, [timeline.head])]
        candidates = (timeline.snapshot(save).candidate for save in saves)
        return next((each for each in candidates if self._is_on_disk(each)), None)

    def commit(self, trainer="running"):
        """The save that this look finds new or changed, if there is one."""
        timeline = self.look(trainer)
        for save in [*timeline.unstored(), *filter(None, [timeline.head])]:
            if self._is_on_disk((snapshot := timeline.snapshot(save)).candidate):
                self.snapshot = snapshot
                own = {(path, stat.version) for path, stat in snapshot.candidate.files.items()}
                is_new = not own <= self.stored
                self.stored |= own | {(path, stat.version) for path, stat in snapshot.side.items()}
                timeline.mark_stored(save, save.complete, "id", head=True)
                return snapshot.candidate if is_new else None
        return None

    def save(self, files):
        """Write the files in order, looking after each, and then train for a minute."""
        for path, content in files.items():
            self.write(path, content)
            self.look()
        self.rest(60)
        return self.commit()

    def saves(self, trainer="running"):
        return {save.name: save for save in self.look(trainer).tracker.saves}

    def describe(self):
        """For a failing test."""
        return "\n".join(
            f"{save.name} {sorted(save.paths())} complete={bool(save.complete)} "
            f"{[problem.text for problem in save.problems]}"
            for save in self.timeline.tracker.saves
        )

    def why_not(self, name, trainer="running"):
        return "; ".join(problem.text for problem in self.saves(trainer)[name].problems)

    @property
    def side(self):
        """The side files of the newest checkpoint."""
        snapshot = self.timeline.snapshot(self.timeline.head)
        return {path for path, stat in snapshot.side.items() if stat.kind != "dir"}

    @property
    def logs(self):
        return self.timeline.tracker.unstored["log"]

    def _is_on_disk(self, candidate):
        tree = self.tree()
        return all(p in tree and tree[p].version == s.version for p, s in candidate.files.items())

    def _mtime_ns(self):
        return _EPOCH_NS + round(self.now * 1e9)
