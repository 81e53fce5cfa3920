"""Which of a save's files are its own, and what later saves can learn from it."""

import posixpath
from collections.abc import Collection, Iterable, Iterator

from piton.run.entry import FIXED_NAME
from piton_sidecar.disk.tree import Tree
from piton_sidecar.formats.contents import OPEN
from piton_sidecar.layouts import counters, names
from piton_sidecar.layouts.candidates import Candidate, Directory
from piton_sidecar.layouts.counters import Strength
from piton_sidecar.layouts.history import MAX_SERIES, History, Role, SavePattern, Usage
from piton_sidecar.layouts.labels import QUIET_SECONDS, Labeller, Rank
from piton_sidecar.layouts.saves import Part, Save

_LIGHT_BYTES = 1 << 20


def split(save: Save) -> tuple[list[Part], list[Part]]:
    """The parts that make the save, and those that only came with it, such as best.pt."""
    parts = list(save.parts.values())
    weighty = [part for part in parts if part.rank != Rank.OCCASIONAL]
    if save.rank <= Rank.OCCASIONAL:
        weighty = parts
    known = [part for part in weighty if part.label.series in save.known]
    if known and max(part.rank for part in known) >= save.rank:
        end = max(part.first.number for part in known)
        main = [part for part in weighty if part.first.number <= end]
    else:
        main = [part for part in weighty if not part.late] or weighty
    roots = {part.label.root for part in main} - {""}
    numbers = {part.label.identity for part in main if part.label.strength >= Strength.PLAIN}
    inodes = {stat.inode for part in main for stat in part.files.values()}
    chosen = set(main)
    for part in parts:
        if part.label.strength >= Strength.STEP and part.label.root in roots:
            chosen.add(part)
        elif part.rank != Rank.OCCASIONAL:
            alias = part.first.stat.inode in inodes
            if part.label.identity in numbers or alias or names.is_optimizer(part.first.path):
                chosen.add(part)
    return [part for part in parts if part in chosen], [p for p in parts if p not in chosen]


def candidate_of(
    save: Save, inherited: Tree, directory: Directory, labeller: Labeller, history: History
) -> Candidate:
    """`inherited`: what lies in its numbered folder, and was not written by it."""
    main, _ = split(save)
    files = inherited | {path: stat for part in main for path, stat in part.files.items()}
    name, folder, step = _name(main, labeller, history)
    numbers = {part.label.counter.order for part in main if part.label.root}
    for part in (*save.leading.values(), *save.trailing.values()):
        if _is_own(save, part, name, numbers, labeller, history) and not _stays_open(
            save, part, directory
        ):
            for path, stat in part.files.items():
                # One that is written again before the first save has rested keeps its own time.
                stale = not (directory.has(path, stat) or save.successor or save.known)
                if not stale or path in save.vanished:
                    files[path] = stat
    return Candidate(name, files, folder, step)


def _stays_open(save: Save, part: Part, directory: Directory) -> bool:
    """A buffer that is open from before the save began is mapped into memory."""
    is_buffer = part.label.meaning == "buffer" and part in save.leading.values()
    return is_buffer and directory.contents(part.first.path).flaw == OPEN


def _is_own(
    save: Save,
    part: Part,
    name: str,
    numbers: Collection[object],
    labeller: Labeller,
    history: History,
) -> bool:
    path, stat, series = part.first.path, part.first.stat, part.label.series
    if series in save.frequent or names.is_appended(path) or names.is_occasional(path):
        return False
    if part.whole.keys() != part.files.keys() and not (names.is_state(path, stat) or save.known):
        return path.endswith(".json")  # Any other is a log that is held open.
    if names.may_point(path, stat) or part.label.meaning == "buffer":
        return not labeller.rules.checkpoints or names.may_point(path, stat)
    if history.role(series) in ("part", "leading", "trailing") and save.known:
        return labeller.is_heuristic or not labeller.rules.checkpoints
    light = sum(each.size for each in part.files.values()) <= _LIGHT_BYTES
    if part.label.root:
        return part.label.counter.order in numbers and not names.lies_in(path, names.SOURCES)
    in_folder = name == FIXED_NAME or path.startswith(f"{name}/")
    return in_folder and light and not names.lies_in(path, names.SOURCES)


def _name(
    main: list[Part], labeller: Labeller, history: History
) -> tuple[str, str | None, int | None]:
    """The name, the folder and the step. A save is named after the weights that came first."""
    files = {path: stat for part in main for path, stat in part.files.items()}
    state = [path for path, stat in files.items() if names.is_state(path, stat)]
    fixed = [path for path in state if labeller.label(path).strength < Strength.PLAIN]
    fixed_suffices = len(fixed) > 1 and keeps_optimizer_apart(files, labeller)
    numbered = [
        part
        for part in main
        if part.label.root and not (fixed_suffices and part.label.strength >= Strength.PLAIN)
    ]
    if not numbered:
        holders = [names.parent(path) for path in files if labeller.is_marker(path)]
        if holders and holders[0] and all(path.startswith(f"{holders[0]}/") for path in state):
            return holders[0], holders[0], None
        folder = common_folder(state or files)
        # Each start may have a folder of its own, which is then what the trainer resumes from.
        is_a_run = any(map(counters.counter_in, folder.split("/")))
        return folder if is_a_run else FIXED_NAME, folder or None, None
    part = min(
        numbered,
        key=lambda part: (
            -part.label.strength,
            part.first.path not in state,
            names.is_optimizer(part.first.path),
            part.first.number,
        ),
    )
    labels = [labeller.label(path) for path in part.files]
    label = max(labels, key=lambda each: each.counter.order)
    is_slot = label.series in history.reused and label.strength == Strength.PLAIN
    is_folder = any(path.startswith(f"{label.name}/") for path in files)
    return label.name, label.name if is_folder else None, None if is_slot else label.counter.step


def keeps_optimizer_apart(files: Iterable[str], labeller: Labeller) -> bool:
    """Whether the optimizer has a fixed name, so that no numbered file resumes by itself."""
    optimizers = [labeller.label(path) for path in files if names.is_optimizer(path)]
    return bool(optimizers) and all(each.strength < Strength.PLAIN for each in optimizers)


def common_folder(paths: Iterable[str]) -> str:
    return posixpath.commonpath({names.parent(path) for path in paths} or {""})


def pattern_of(save: Save, uncounted: Collection[str], pause: float | None) -> SavePattern:
    """`uncounted`: files whose number the save itself states, so that it may change."""
    began, usage = save.began, {series: Usage("frequent") for series in save.frequent}
    for part, role in _roles(save, uncounted, pause):
        if part.label.series not in save.frequent:
            size = sum(stat.size for stat in part.files.values())
            times = round(part.ended - began, 6), round(part.began - began, 6)
            usage[part.label.series] = Usage(role, len(part.files), size, *times)
    largest = sorted(usage, key=lambda series: (-usage[series].size, series))[:MAX_SERIES]
    return SavePattern({each: usage[each] for each in largest}, save.rank, pause)


def _roles(
    save: Save, uncounted: Collection[str], pause: float | None
) -> Iterator[tuple[Part, Role]]:
    yield from ((part, "leading") for part in save.leading.values())
    for part in save.trailing.values():
        # An empty file that comes much later may announce the next save.
        empty = all(stat.kind == "file" and not stat.size for stat in part.files.values())
        if not empty or part.began - save.ended < QUIET_SECONDS:
            yield part, "trailing"
    parts = sorted(save.parts.values(), key=lambda p: (p.label.strength, p.first.number))
    inodes: set[int] = set()
    for part in parts:
        path, own = part.first.path, {stat.inode for stat in part.files.values()}
        # What came long before the rest of a first save, such as a vocabulary, was no part of it.
        long_before = not save.known and pause and save.ended - part.ended > max(1, pause / 2)
        optional = (
            own <= inodes
            or (part.rank == Rank.OUTPUT and part.label.meaning != "buffer")
            or (names.is_occasional(path) and save.rank > Rank.OCCASIONAL)
            or names.is_media(path)
            or path in uncounted
            or long_before
        )
        inodes |= own
        yield part, "optional" if optional else "part"
