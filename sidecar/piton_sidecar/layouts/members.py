"""The numbered files and folders on the disk, and which of them a newer save replaces.

Leaving a save out of a snapshot lets retention delete it, so that needs proof.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from piton_sidecar.layouts import names
from piton_sidecar.layouts.candidates import Directory
from piton_sidecar.layouts.counters import Strength
from piton_sidecar.layouts.history import History
from piton_sidecar.layouts.labels import Label, Labeller, Rank
from piton_sidecar.layouts.saves import Save

_FEW = 3
"""With at most this many members, one deletion shows rotation, and dates show no series."""
_MOST_FOLDS = 10


@dataclass(eq=False)
class Member:
    label: Label
    paths: set[str] = field(default_factory=set)
    """Its files and its folders."""
    save: Save | None = None

    @property
    def number(self) -> int:
        return self.save.number if self.save else -1


class Verdict(NamedTuple):
    fate: Literal["kept", "kept while stored", "left out"]
    reason: str
    replaceable: bool = True
    """It is a save of its own, of a series in which a newer one can replace it."""
    named: bool = False
    torn: bool = False


class Members:
    def __init__(self, labeller: Labeller, history: History) -> None:
        self._labeller, self._history = labeller, history
        self.families: dict[str, dict[tuple[object, ...], Member]] = {}
        self.unnumbered: set[str] = set()
        self._deleted_up_to: dict[str, int] = {}
        self._deleted_during: dict[str, int] = {}

    def add(self, path: str) -> Member | None:
        label = self._labeller.label(path)
        if not label.root:
            self.unnumbered.add(path)
            return None
        family = self.families.setdefault(label.family, {})
        member = family.setdefault(label.identity, Member(label))
        member.paths.add(path)
        return member

    def find(self, label: Label) -> Member | None:
        return self.families.get(label.family, {}).get(label.identity) if label.root else None

    def remove(self, path: str, last: Save | None) -> None:
        label = self._labeller.label(path)
        self.unnumbered.discard(path)
        if not (member := self.find(label)):
            return
        member.paths.discard(path)
        if member.paths:
            return
        family = self.families[label.family]
        del family[label.identity]
        if not family:
            del self.families[label.family]
        if member.save and last:
            key = names.template(label.family)
            if self._deleted_during.get(key) != last.number:
                self._history.rotations[key] = min(2, self._history.rotations.get(key, 0) + 1)
            self._deleted_during[key] = last.number
            highest = max(member.number, self._deleted_up_to.get(label.family, -1))
            self._deleted_up_to[label.family] = highest

    def verdicts(
        self, save: Save, named: Collection[Member], directory: Directory
    ) -> Iterator[tuple[Member, Verdict]]:
        """For each member that an earlier save wrote. `named`: those that a pointer names."""
        for family in self.families.values():
            members = [m for m in family.values() if m.save and m.number <= save.number]
            not_torn = [m for m in members if m.save is save or not _is_torn(m)]
            newest = max(not_torn, key=lambda member: member.number, default=None)
            why_not = newest and self._no_proof(not_torn, newest, save, directory)
            for member in members:
                if member.save is save:
                    continue
                if _is_torn(member) and (not why_not or (newest and newest.save is save)):
                    yield member, Verdict("left out", "it was never complete", torn=True)
                elif why_not:
                    yield member, Verdict("kept", why_not, replaceable=False)
                elif newest:
                    yield member, self._verdict(member, newest, len(not_torn), member in named)

    def _verdict(self, member: Member, newest: Member, count: int, named: bool) -> Verdict:
        label = member.label
        if member.save is newest.save:
            return Verdict("kept", "it is the newest of its kind in its folder")
        if named:
            return Verdict("kept", "a link or a pointer names it", named=True)
        # Such as the best model of an earlier attempt or trial, which saved in another folder.
        if newest.save and newest.save.complete and label.name in newest.save.complete.needs:
            return Verdict("kept", f"{newest.label.name} needs it")
        rotations = self._history.rotations.get(names.template(label.family), 0)
        rotates = rotations > 1 or (rotations == 1 and count <= _FEW)
        replaced = Verdict("left out", f"{newest.label.name} replaces it")
        if label.strength == Strength.DECLARED or not rotates:
            return replaced
        if label.counter.order > newest.label.counter.order:
            return Verdict("left out", f"its number is higher than {newest.label.name}'s")
        chosen = member.number < self._deleted_up_to.get(label.family, -1)
        reason = "the trainer deletes old saves, and has kept this one"
        return Verdict("kept" if chosen else "kept while stored", reason)

    def _no_proof(
        self, members: list[Member], newest: Member, save: Save, directory: Directory
    ) -> str | None:
        """Why a newer member of this family does not replace an older one. None if it does."""
        label = newest.label
        if label.strength == Strength.DECLARED:
            return None
        parts = [
            part
            for part in (newest.save.all_parts() if newest.save else ())
            if part.label.family == label.family
        ]
        if names.is_occasional(label.root):
            return "the trainer picks these by their score"
        if label.strength < Strength.STEP and any(
            part.label.series in self._history.reused for part in parts
        ):
            return "the trainer writes these names again, so their numbers are no steps"
        if not self._holds_a_model(newest, directory):
            siblings = (self.find(part.label) for part in (newest.save or save).parts.values())
            goes_with_model = any(
                other and other is not newest and other.label.identity == label.identity
                for other in siblings
                if other and self._holds_a_model(other, directory)
            )
            if not goes_with_model or label.meaning in ("output", "buffer"):
                framework = self._labeller.rules.require and goes_with_model
                return None if framework else "nothing shows that these are models"
        numbers = [member.label.counter.order[-1] for member in members]
        if label.strength == Strength.DATE and len(members) <= _FEW:
            return "a few dated names may be of different runs"
        is_folder = label.root != parts[0].first.path if parts else False
        counts_up = max(numbers) <= _MOST_FOLDS and not self._labeller.rules.marker
        if label.strength == Strength.PLAIN and is_folder and counts_up:
            return "a few numbered folders may be trials or folds"
        return None

    def _holds_a_model(self, member: Member, directory: Directory) -> bool:
        save = member.save
        parts = [p for p in save.parts.values() if self.find(p.label) is member] if save else []
        alone = self._history.main_rank <= Rank.STATE and member.label.strength == Strength.STEP
        return any(
            part.rank == Rank.MODEL
            or (alone and part.rank == Rank.STATE and not part.first.path.endswith(".npy"))
            or (part.rank == Rank.TEXT_STATE == self._history.main_rank and alone)
            or (self._labeller.is_marker(part.first.path) and part.label.strength > Strength.DATE)
            or (part.rank == Rank.STATE and directory.contents(part.first.path).has_weights)
            for part in parts
        )


def _is_torn(member: Member) -> bool:
    save = member.save
    return bool(save and save.proofs and not (save.complete or save.rewrites))
