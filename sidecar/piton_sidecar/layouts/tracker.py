"""Follows the saves in a directory of one layout, from one look at it to the next."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping

from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.formats.contents import OPEN, Inspector
from piton_sidecar.layouts import learning, logged, names, renames, replay
from piton_sidecar.layouts.baseline import Baseline
from piton_sidecar.layouts.boundaries import Boundaries
from piton_sidecar.layouts.candidates import Directory, TrainerState
from piton_sidecar.layouts.history import History, SavePattern
from piton_sidecar.layouts.judge import SETTLE_SECONDS, Judge
from piton_sidecar.layouts.labels import Labeller, Rank, Use
from piton_sidecar.layouts.members import Members
from piton_sidecar.layouts.open_logs import OpenLogs
from piton_sidecar.layouts.renames import RenameReader
from piton_sidecar.layouts.saves import Deletion, Part, Save, Write
from piton_sidecar.layouts.scratch import Scratch
from piton_sidecar.layouts.verdicts import Verdicts

_SECOND_NS = 10**9


class SaveTracker:
    def __init__(
        self, labeller: Labeller, inspector: Inspector, history: History, nodes: int = 1
    ) -> None:
        self.labeller, self.history, self.nodes = labeller, history, nodes
        self.directory = Directory({}, inspector)
        self.boundaries = Boundaries(labeller, history)
        self.members = Members(labeller, history)
        self.scratch = Scratch(labeller, history)
        self.saves: list[Save] = []
        """In the order of saving: those that are on the disk, and the last few."""
        self.head: Save | None = None
        self.unstored: dict[Use, set[str]] = {
            use: set() for use in ("ignored", "temporary", "log", "pointer")
        }
        self.written: dict[str, int] = {}
        """The number of each path's last write or deletion."""
        self.rewrites: Counter[str] = Counter()
        """How often each path was written again, in whole, since the last save began."""
        self.held_open: set[str] = set()
        self.retired: dict[str, int] = {}
        """Files of earlier saves under a new name, each with the number of its renaming."""
        self.trainer: TrainerState = "running"
        self.now = 0.0
        self._verdicts = Verdicts(self.members, self.scratch, self.saves, self.unstored["log"])
        self._open_logs = OpenLogs()
        self._numbers, self._looks = itertools.count(1), 0
        self._unjudged: set[Save] = set()
        self._temporary_at = self._scratch_due = 0.0
        self._metrics_due: float | None = None
        """When the last save's metrics are read again, since more have been logged."""

    @property
    def judge(self) -> Judge:
        return Judge(
            self.directory, self.labeller, self.history, self.trainer, self.now, self.nodes
        )

    def begin(self, tree: Tree, baseline: Baseline, now: float, trainer: TrainerState) -> None:
        """Replay what is on the disk, with the stored saves first."""
        self.directory, self.now, self.trainer = self._at(tree), now, trainer
        files = {path: stat for path, stat in tree.items() if self._admit(path, stat)}
        labeller, head = self.labeller, baseline.head
        own = {path for path, stat in (head.files if head else {}).items() if self._has(path, stat)}
        copied = trainer == "unwatched" and replay.was_copied(files, labeller)
        earlier, later = baseline.split_at_head(files, own, labeller, copied=copied)
        learns = not self.history.patterns
        for path in earlier:
            self._add(path, 0 if copied else replay.written_ns(files[path]), learns=learns)
        self._adopt(baseline, copied)
        for path in later:
            self._add(path, 0 if copied else replay.written_ns(files[path]))
        self.boundaries.watching = True
        self._judge_changed()

    def observe(
        self,
        tree: Tree,
        changed: Tree,
        removed: Collection[str],
        order: Mapping[str, int],
        now: float,
        trainer: TrainerState,
    ) -> None:
        """`order` tells apart writes that have the same time."""
        old, self._looks = self.directory.tree, self._looks + 1
        if trainer != self.trainer:
            self._unjudged.update(save for save in self.saves if not save.complete)
        if not (trainer == self.trainer == "gone"):  # The silence of a dead trainer is no rest.
            self.now = now
        self.directory, self.trainer = self._at(tree), trainer
        self._open_logs.forget_closed(self.directory)
        retired = self._note_renames(old, changed, removed)
        for path in order.keys() - tree.keys() - old.keys():
            self.scratch.came_and_went(path, self.boundaries.last, changed)
        writes = []
        for path, stat in changed.items():
            if path in old and old[path].version == stat.version:
                self._restat(path, stat)
            elif path in retired:
                self._admit(path, stat)
                self.retired[path] = next(self._numbers)
            elif self._admit(path, stat):
                self.retired.pop(path, None)
                # A file that is moved or copied into place keeps an earlier mtime.
                moved = stat.ctime_ns - stat.mtime_ns > _SECOND_NS
                time = stat.ctime_ns if moved else replay.written_ns(stat)
                key = replay.natural_key(path, stat, self.labeller)
                # Events can lag behind a listing, so a marker is last within one tick regardless.
                writes.append((time, self.labeller.is_marker(path), order.get(path, -1), key, path))
        for time, *_, path in sorted(writes):
            self._add(path, time)
        self._judge_changed()

    @property
    def recheck_in(self) -> float | None:
        """Seconds until a verdict may change with no change on disk."""
        waits = [p.recheck_in for save in self._unjudged for p in save.problems if p.recheck_in]
        waits += [self._scratch_due - self.now] if self._scratch_due else []
        waits += [] if self._metrics_due is None else [self._metrics_due - self.now]
        return min(waits, default=None)

    def pattern(self, save: Save) -> SavePattern:
        return learning.pattern(save, self.judge)

    def rejudge(self, save: Save) -> None:
        self._unjudged.add(save)
        self._judge_changed()

    def withdraw(self, save: Save) -> None:
        """Drop a save that turned out only to touch the files of the one that it `rewrites`."""
        earlier, index = save.rewrites, self.saves.index(save)
        del self.saves[index]
        self._unjudged.discard(save)
        before = self.saves[index - 1] if index else None
        if before:
            before.successor = save.successor
        if self.boundaries.last is save:
            self.boundaries.between |= save.leading
        index_of = self.boundaries.by_identity
        for identity in [identity for identity, each in index_of.items() if each is save]:
            del index_of[identity]
        if self.boundaries.last is save:
            self.boundaries.last = before
        for series, part in save.parts.items() if earlier else ():
            if earlier:
                earlier.parts.setdefault(series, part).files.update(part.files)
                self.boundaries.by_identity[part.label.identity] = earlier
                self._claim(earlier, part.first)
                self._unjudged.add(earlier)

    def _at(self, tree: Tree) -> Directory:
        return Directory(tree, self.directory.inspector)

    def _has(self, path: str, stat: FileStat) -> bool:
        return self.directory.has(path, stat)

    def _admit(self, path: str, stat: FileStat) -> bool:
        """Whether it is a file or link that may be part of a save."""
        use, last = self.labeller.use(path, stat), self.boundaries.last
        if last and self._metrics_due is None and logged.has_metrics(path):
            # A logger may flush minutes late. A log can be long, so it is read less and less often.
            self._metrics_due = self.now + max(0.5, (self.now - last.touched_at) / 2)
        if use == "stored":
            self.unstored["pointer"].discard(path)
            self.members.add(path)
            return stat.kind != "dir"
        self.unstored[use].add(path)
        if use == "temporary" and stat.size:
            self._temporary_at = self.now
        elif use == "pointer":
            self._verdicts.see_pointer(path, stat)
            self._unjudged.update(save for save in self.saves[-4:] if not save.complete)
            self._unjudged.update(self.saves[-1:])
        return False

    def _write(self, path: str, stat: FileStat, time_ns: int) -> Write:
        label, rank = self.labeller.label(path), self.labeller.rank(path, stat)
        return Write(path, stat, label, rank, time_ns / 1e9, next(self._numbers), self._looks)

    def _add(self, path: str, time_ns: int, *, learns: bool = True) -> None:
        write = self._write(path, self.directory.tree[path], time_ns)
        if path in self.written and not self.directory.contents(path).flaw:
            self.rewrites[path] += 1
        self.written[path] = write.number
        if path in self.held_open and self.directory.contents(path).flaw == OPEN:
            return
        self.held_open.discard(path)
        self._open_logs.note(write, self.directory)
        if self.scratch.takes(write):
            self._unjudged.update(self.saves[-1:])
            return
        last = self.boundaries.last
        if last and self.boundaries.can_open(write):
            self._release_open_files(last, write)
            if write.label.series in last.parts and write.at - last.ended > SETTLE_SECONDS:
                self._release_open_logs(last)
            if last.vanished and write.label.series in last.parts:
                self.scratch.settle(last, self.now, ended=True)
                if self.scratch.takes(write):
                    return
        last = self.boundaries.last
        save = self.boundaries.add(write, self.now)
        if save and save is self.boundaries.last and save is not last:
            self.saves.append(save)
            self.rewrites.clear()
            self._metrics_due = None
            if last:
                self._close(last, save, learns=learns)
        if save:
            self._claim(save, write)
            self._unjudged.add(save)
        part = save.part_with(path, write.label.series) if save else None
        if part := part or self.boundaries.between.get(write.label.series):
            self._inspect(part, [path] if path in part.files else [])

    def _claim(self, save: Save, write: Write) -> None:
        """A numbered folder is its save's, with what lay in it before the weights came."""
        member = self.members.find(write.label)
        if member is None or not save.has_root(write.label.root) or member.save is save:
            return
        earlier, member.save = member.save, save
        if earlier is None and self._verdicts.owns_folder(save, write.label, self.labeller):
            for path in sorted(member.paths - save.paths() - self.scratch.present.keys()):
                if (stat := self.directory.tree[path]).kind != "dir" and path in self.written:
                    before = self._write(path, stat, replay.written_ns(stat))._replace(number=0)
                    save.leading.pop(before.label.series, None)
                    save.parts.setdefault(before.label.series, Part.of(before)).add(before)

    def _release_open_files(self, last: Save, write: Write) -> None:
        """A file that stays open while the trainer saves, such as a mapped buffer, is no save."""
        for part in list(last.parts.values()):
            if part.rank < Rank.MODEL and write.at - part.began > 1 and not part.whole:
                for path in [p for p in part.files if p != write.path]:
                    if self.directory.contents(path).flaw == OPEN and len(part.files) == 1:
                        last.remove(path)
                        self.held_open.add(path)
        if not last.parts and last is not self.head:
            self.withdraw(last)

    def _release_open_logs(self, last: Save) -> None:
        for write in self._open_logs.open_before(last):
            last.frequent.add(write.label.series)
            last.remove(write.path)
            self.boundaries.forget(write.path, write.label.series)
            self.held_open.add(write.path)
            self._unjudged.add(last)

    def _close(self, save: Save, successor: Save, *, learns: bool) -> None:
        for part in list(successor.parts.values()):
            self._claim(successor, part.first)
        self.scratch.settle(save, self.now, ended=True)
        if save.moved_on:
            self.scratch.outlived(save)
        if save.rewrites and not save.state() and save.rewrites.state():
            self.withdraw(save)
        elif not save.learned and save.parts:
            self._judge(save, confirm=False)
            save.learned = True
            self._unjudged.add(save)
            if learns:
                learning.learn(save, successor, self.judge, watching=self.boundaries.watching)
        self._forget_old_saves()

    def _forget_old_saves(self) -> None:
        if len(self.saves) % 16:
            return
        on_disk = {m.save for family in self.members.families.values() for m in family.values()}
        kept = on_disk.union(self.saves[-4:], [self.head])
        for save in self.saves:
            save.rewrites = save.rewrites if save.rewrites in kept else None
        self.saves[:] = [save for save in self.saves if save in kept]
        index = self.boundaries.by_identity
        for identity in [identity for identity, save in index.items() if save not in kept]:
            del index[identity]
        self._unjudged &= kept

    def _adopt(self, baseline: Baseline, copied: bool) -> None:
        """Insert the head, after the saves that came before it."""
        if not (head := baseline.head):
            return
        for save in self.saves:
            self._judge(save, confirm=False)
            save.learned = save.moved_on = True
            files = save.candidate.files if save.candidate else {}
            if all(
                baseline.is_stored(*item) for item in files.items() if not names.may_point(*item)
            ):
                save.complete = save.stored = save.candidate
                self._unjudged.discard(save)
            save.passed_over = not (save.stored or baseline.backfills)
        save = Save(next(self._numbers), self.now, self.now, learned=True)
        writes = [
            self._write(path, stat, 0 if copied else replay.written_ns(stat))
            for path, stat in sorted(head.files.items(), key=lambda item: item[1].mtime_ns)
            if self.labeller.use(path, stat) != "pointer"  # No save would ever be seen to write it.
        ]
        roots = {each.label.root for each in writes if self.boundaries.can_open(each)} - {""}
        for write in writes:
            weighty = self.boundaries.can_open(write) or write.label.root in roots
            parts = save.parts if weighty else save.trailing if save.parts else save.leading
            parts.setdefault(write.label.series, Part.of(write)).add(write)
            if self._has(write.path, write.stat):
                self._inspect(parts[write.label.series])
            else:
                save.vanished[write.path] = Deletion(self.now, renamed=False)
            # It was whole, so a file of its name is a later save's, however soon it came.
            parts[write.label.series].whole.setdefault(write.path, True)
        save.known, save.checkpoint_id = frozenset(save.parts), baseline.head_id
        save.candidate = save.complete = save.stored = head
        self.head = save
        self.saves.append(save)
        if save.parts:
            self.boundaries.insert(save)
            for part in list(save.parts.values()):
                self._claim(save, part.first)
            if not any(map(self.history.samples, save.parts)):
                self.history.add(self.pattern(save))

    def _note_renames(
        self, old: Mapping[str, FileStat], changed: Tree, removed: Collection[str]
    ) -> set[str]:
        """Gives the new paths of earlier saves' files. Moving those is no new save."""
        reader = RenameReader(self.boundaries, self.labeller, self.scratch, self.now)
        moves = renames.find(old, changed, removed, reader.was_growing)
        retired = {
            path
            for path, source in moves.items()
            if source in self.retired or reader.retires(source, path, changed)
        }
        for path in moves.keys() - retired:
            if moves[path] in removed:
                certain = renames.purpose_by_name(moves[path], path) == "publish"
                self._drop_temporary(moves[path], certain=certain)
        sources = set(moves.values())
        for path in removed:
            self._remove(path, renamed=path in sources)
        return retired

    def _drop_temporary(self, path: str, *, certain: bool) -> None:
        """Take a file out of its save, because it was renamed as soon as it was written."""
        save, series = self.boundaries.holder(path), self.labeller.label(path).series
        was_saved = save and save.complete and path in save.complete.state
        is_usual = was_saved or self.history.role(series) == "part"
        if (is_usual and not certain) or path not in self.written:
            return
        self.history.transient.add(series)
        if save and not (save.stored or save.successor):
            save.remove(path)
            self._unjudged.add(save)
            if not save.parts and save is not self.head:
                self.withdraw(save)

    def _remove(self, path: str, *, renamed: bool) -> None:
        save, label = self.boundaries.holder(path), self.labeller.label(path)
        if save:
            save.vanished[path] = Deletion(self.now, renamed)
            self._unjudged.add(save)
        self.boundaries.forget(path, label.series)
        self.retired.pop(path, None)
        if self.scratch.present.pop(path, None):
            self._unjudged.update(self.saves[-2:])
        if not any(path in paths for paths in self.unstored.values()):
            self.written[path] = next(self._numbers)
        self.members.remove(path, None if renamed else self.boundaries.last)
        for paths in (*self.unstored.values(), self.held_open):
            paths.discard(path)
        self.labeller.forget(path)
        self.directory.inspector.forget(path)

    def _restat(self, path: str, stat: FileStat) -> None:
        """Update a file of which only the mode or the ctime has changed."""
        save = self.boundaries.holder(path) if stat.kind != "dir" else None
        part = save.part_with(path, self.labeller.label(path).series) if save else None
        if save and part and part.files[path].version == stat.version:
            part.files[path] = stat
            self._unjudged.add(save)

    def _inspect(self, part: Part, paths: Collection[str] | None = None) -> None:
        for path in part.files if paths is None else paths:
            if path not in part.whole and self._has(path, part.files[path]):
                contents = self.directory.contents(path)
                if contents.flaw is None and (part.files[path].size or part.rank < Rank.OCCASIONAL):
                    part.whole[path] = contents.checked

    def _judge_changed(self) -> None:
        last, self._scratch_due = self.boundaries.last, 0.0
        for part in self.boundaries.between.values():
            self._inspect(part)
        if last and self.trainer in ("running", "succeeded"):
            succeeded = self.trainer == "succeeded"
            if self.now >= last.touched_at + SETTLE_SECONDS:
                self._release_open_logs(last)
            elif self._open_logs.open_before(last):
                self._scratch_due = last.touched_at + SETTLE_SECONDS
            if wait := self.scratch.settle(last, self.now, ended=succeeded):
                self._scratch_due = self.now + wait
            if succeeded and last.rewrites and not last.state() and last.rewrites.state():
                self.withdraw(last)
        if last and last.candidate is None and self.labeller.rules.needs:
            self._judge(last, confirm=False)  # The save before may need it.
        if self._metrics_due and (self._metrics_due <= self.now or self.trainer != "running"):
            self._metrics_due = None
            self._unjudged.update(save for save in self.saves[-1:] if save.complete)
        for save in sorted(self._unjudged, key=lambda save: save.number):
            self._judge(save)
            waits = any(problem.recheck_in for problem in save.problems)
            if not (waits or (save is last and (save.problems or save.vanished))):
                self._unjudged.discard(save)

    def _judge(self, save: Save, *, confirm: bool = True) -> None:
        if not save.parts:
            return
        for part in save.all_parts():
            self._inspect(part)
        idle_since = save.touched_at
        if any(self.directory.tree[path].size for path in self.unstored["temporary"]):
            idle_since = max(idle_since, self._temporary_at)
        self._verdicts.update(save, self.judge, idle_since, confirm=confirm)
