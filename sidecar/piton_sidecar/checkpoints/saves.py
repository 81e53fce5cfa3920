"""Which checkpoints on disk are news, and where they belong among the stored ones. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from piton.run import Checkpoint
from piton_sidecar.checkpoints.ledger import Ledger
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.layouts.model import Survey, Unit

Change = Literal["new", "grown", "changed"]


@dataclass(frozen=True)
class Save:
    """A checkpoint on disk that the bucket lacks in this form."""

    unit: Unit
    entries: Tree
    change: Change
    older: bool
    """It was saved before the newest stored one, so it must not become the newest."""

    @property
    def name(self) -> str:
        return self.unit.name

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries.values())

    @property
    def identity(self) -> tuple[str, int]:
        """The same while it gains files, and different when the name is saved again."""
        return self.name, min(mtimes(self.entries))


def mtimes(entries: Mapping[str, FileStat]) -> list[int]:
    return [entry.mtime_ns for entry in entries.values() if entry.kind != "dir"] or [0]


def entries_of(unit: Unit, tree: Mapping[str, FileStat]) -> Tree:
    return {path: tree[path] for path in unit.paths}


def differs(now: FileStat, then: FileStat) -> bool:
    """A later ctime alone may be a rewrite that kept its mtime."""
    return now.version != then.version or (now.kind == "file" and now.ctime_ns > then.ctime_ns)


def compare(now: Mapping[str, FileStat], then: Mapping[str, FileStat]) -> Change | None:
    if any(differs(entry, then[path]) for path, entry in now.items() if path in then):
        return "changed"
    if now.keys() <= then.keys():
        return None  # One that only loses files is being rotated.
    return "grown" if then.keys() <= now.keys() else "changed"


def find_saves(survey: Survey, tree: Mapping[str, FileStat], ledger: Ledger) -> list[Save]:
    order = {unit.name: index for index, unit in enumerate(survey.units)}
    newest_index = order.get(ledger.newest_name or "")
    # A layout may come to call the same files by another name.
    renamed = {
        path: entry
        for name, held in ledger.units.items()
        if name not in order
        for path, entry in held.entries.items()
    }
    saves = []
    for index, unit in enumerate(survey.units):
        entries, held = entries_of(unit, tree), ledger.units.get(unit.name)
        change = compare(entries, held.entries if held else renamed)
        if change is None and held and held.id and entries.keys() == held.entries.keys():
            pointed_at = index == newest_index and not unit.pointers.keys() <= set(held.pointers)
            change = "grown" if held.reopened or pointed_at else None
        if change is None:
            continue
        times = mtimes(entries)
        if newest_index is None:
            older = max(times) < ledger.newest_ns
        else:
            older = index < newest_index and min(times) <= ledger.newest_ns
        saves.append(Save(unit, entries, change if held else "new", older))
    return saves


def place(
    listed: Sequence[Checkpoint], added: Checkpoint, *, before: set[str], replaces: str | None
) -> list[Checkpoint]:
    """In place of `replaces`, or else ahead of the first of `before`, or else last."""
    if any(each.id == replaces for each in listed):
        return [
            added if each.id == replaces else _redirect(each, replaces, added.id) for each in listed
        ]
    index = next((i for i, each in enumerate(listed) if each.id in before), len(listed))
    return [*listed[:index], added, *listed[index:]]


def _redirect(checkpoint: Checkpoint, old: str | None, new: str) -> Checkpoint:
    if old not in checkpoint.needs:
        return checkpoint
    needs = tuple(new if each == old else each for each in checkpoint.needs)
    return checkpoint.model_copy(update={"needs": needs})
