"""Which layout a directory has, judged by the names that have appeared in it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from piton.config.layout import Layout, Rules
from piton.run.names import parents
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts import counters, names
from piton_sidecar.layouts.candidates import TrainerState
from piton_sidecar.layouts.counters import Strength
from piton_sidecar.layouts.labels import Labeller, Rank
from piton_sidecar.layouts.presets import GENERIC, clues_in, likely_presets, presets

RULES = "rules"
_MAX_EXAMPLES = 1024
_ZEROS = str.maketrans("123456789", "0" * 9)


@dataclass
class _TemporaryFolder:
    touched_at: float
    files: Tree = field(default_factory=dict)
    roots: set[str] = field(default_factory=set)
    saved_again: bool = False


class Detector:
    def __init__(self, layout: Layout, before: str | None) -> None:
        """`before`: the layout of the run's newest checkpoint."""
        self._layout, self._before = layout, before
        self._clues: set[str] = set()
        self._examples: dict[str, tuple[str, FileStat]] = {}
        self._tree: Tree = {}
        self._temporary: dict[str, _TemporaryFolder] = {}
        self._lasting: set[str] = set()
        self._runs: set[str] = set()
        self._disproved: set[str] = set()
        self._has_state = False
        self._plain = self._make(Rules())
        self._labeller: Labeller | None = None
        self.name = RULES if layout.rules else layout.preset.replace("auto", GENERIC)
        self.is_hint = False
        """The files only look like the beginning of that framework's first save."""

    def keep(self, paths: Iterable[str]) -> None:
        """These are stored, so no folder above them is temporary."""
        folders = {folder for path in paths for folder in parents(path)}
        self._last({each for each in folders if names.matches(names.base(each), names.TEMPORARY)})

    def disprove(self) -> None:
        """The trainer has moved on or succeeded without leaving the framework's signs."""
        self._disproved.add(self.name)
        self._labeller = None

    def note_runs(self, folders: set[str]) -> None:
        """The trainer saves again and again within each of these, so its number is no step."""
        self._runs |= folders
        self._plain, self._labeller = self._make(Rules()), None

    def see(self, tree: Tree, changed: Tree, now: float, trainer: TrainerState) -> Labeller:
        self._tree = tree
        for path, stat in changed.items():
            if not names.lies_in(path, self._plain.ignore):
                self._note(path, stat, now)
        self._last({f for f, seen in self._temporary.items() if self._lasts(seen, trainer)})
        if self._labeller is None:
            self._labeller = self._choose()
        return self._labeller

    def _note(self, path: str, stat: FileStat, now: float) -> None:
        shape = path[:-1].translate(_ZEROS) + path[-1]  # The last digit may be that of .h5.
        is_state = names.is_state(path, stat)
        if self._layout.preset == "auto" and not self._layout.rules:
            clues = clues_in(shape)
            if not self._clues.issuperset(clues):
                self._clues.update(clues)
                self._labeller = None
        folder = self._plain.temporary_part(path)
        if folder and folder != path and is_state:
            self._note_temporary(folder, path, stat, now)
        self._has_state |= is_state and not folder
        room = len(self._examples) < _MAX_EXAMPLES * (1 + is_state)
        if room and stat.kind != "dir" and (shape not in self._examples or is_state):
            self._labeller = self._labeller if shape in self._examples else None
            self._examples[shape] = path, stat
        if (
            self._labeller
            and self._containers(path, stat, self._labeller) - self._labeller.containers
        ):
            self._labeller = None

    def _note_temporary(self, folder: str, path: str, stat: FileStat, now: float) -> None:
        counter = counters.counter_in(names.base(folder))
        if counter and counter.strength >= Strength.PLAIN:
            return  # Such as step_5.tmp, which can only be one save on its way.
        seen = self._temporary.setdefault(folder, _TemporaryFolder(now))
        old, label = seen.files.get(path), self._plain.label(path)
        rewritten = old is not None and old.inode == stat.inode and stat.size <= old.size > 0
        seen.saved_again |= rewritten and now - seen.touched_at > 1
        seen.files[path], seen.touched_at = stat, now
        if label.strength >= Strength.STEP and label.root.startswith(f"{folder}/"):
            seen.roots.add(label.root)

    def forget(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._temporary.pop(path, None)
            if path in self._lasting:  # It was renamed after all.
                self._lasting.remove(path)
                self._has_state = True
                self._plain, self._labeller = self._make(Rules()), None

    def _lasts(self, seen: _TemporaryFolder, trainer: TrainerState) -> bool:
        """A folder such as tmp_trainer/ is where the trainer saves, and is never renamed."""
        only_place = not self._has_state
        return only_place or len(seen.roots) > 1 or seen.saved_again or trainer == "succeeded"

    def _last(self, folders: set[str]) -> None:
        if folders:
            self._lasting |= folders
            self._temporary = {f: seen for f, seen in self._temporary.items() if f not in folders}
            self._plain, self._labeller = self._make(Rules()), None

    def _choose(self) -> Labeller:
        layout = self._layout
        if layout.rules or layout.preset != "auto":
            return self._make(layout.rules or presets()[layout.preset].rules)
        found, before = likely_presets(self._clues), self._before
        # While the only save is being replaced, the signs may be gone.
        if before and before in presets() and not self._preset(before).quiet_seconds:
            signs = [clue for clue in found if clue[1]]
            place = list(presets()).index
            found = sorted([*signs, (before, True)], key=lambda clue: place(clue[0]))
        for name, sure in found:
            labeller = self._preset(name)
            possible = name not in self._disproved and before in (None, name)
            if (sure or possible) and self._fits(labeller):
                self.name, self.is_hint = name, not sure
                return labeller
        self.name, self.is_hint = GENERIC, False
        return self._plain

    def _fits(self, labeller: Labeller) -> bool:
        rules = labeller.rules
        stored = {p: s for p, s in self._examples.values() if labeller.use(p, s) == "stored"}
        if rules.checkpoints:
            least = Strength.DECLARED
        else:
            least = Strength.DATE if rules.require else Strength.NONE
        others = [path for path in stored if labeller.label(path).strength < least]
        if len(others) == len(stored):  # The first save may still be under a temporary name.
            return not any(names.is_state(path, stored[path]) for path in others)
        # A script's own last.ckpt is no Lightning checkpoint if its optimizer is saved apart.
        apart = rules.checkpoints and any(map(names.is_optimizer, others))
        return labeller.has_marker or not apart

    def _preset(self, name: str) -> Labeller:
        return self._make(presets()[name].rules)

    def _make(self, rules: Rules) -> Labeller:
        layout = self._layout
        own = layout.rules or rules
        ignore = tuple(glob.strip("/").removeprefix("./") for glob in (*own.ignore, *layout.ignore))
        logs = tuple(glob.strip("/").removeprefix("./") for glob in (*own.logs, *layout.log_files))
        labeller = Labeller(rules, ignore, logs, frozenset(self._runs), frozenset(self._lasting))
        found = (self._containers(path, stat, labeller) for path, stat in self._tree.items())
        containers = labeller.containers.union(*found)
        return Labeller(rules, ignore, logs, containers, labeller.lasting)

    @staticmethod
    def _containers(path: str, stat: FileStat, labeller: Labeller) -> set[str]:
        """The folders above a save that have a number, and could be taken for saves themselves."""
        rules, name = labeller.rules, names.base(path)
        if "/" not in path:
            return set()
        if name == rules.marker:
            above = parents(names.parent(path))
        elif any(name == pointer.name for pointer in rules.pointers):
            above = parents(path)
        elif not rules.checkpoints and labeller.rank(path, stat) >= Rank.STATE:
            label = labeller.label(path)
            above = [
                each for each in parents(label.root) if names.base(each) != str(label.counter.step)
            ]
        else:
            return set()
        if rules.checkpoints:
            return {f for f in above if re.fullmatch(rules.checkpoints, names.base(f), re.DOTALL)}
        return {folder for folder in above if counters.counter_in(names.base(folder))}
