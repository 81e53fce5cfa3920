"""The directory as it stood after one save."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from piton.run.entry import FIXED_NAME
from piton.run.names import parents
from piton_sidecar.disk.tree import FileStat, Tree
from piton_sidecar.formats.contents import CHANGING, EMPTY, OPEN
from piton_sidecar.layouts import names, patterns, pointers, replay
from piton_sidecar.layouts.candidates import Candidate, Pointer
from piton_sidecar.layouts.counters import Strength
from piton_sidecar.layouts.labels import Rank
from piton_sidecar.layouts.members import Member, Verdict
from piton_sidecar.layouts.saves import Save
from piton_sidecar.layouts.tracker import SaveTracker

IsStored = Callable[[str, FileStat], bool]


@dataclass
class Snapshot:
    candidate: Candidate | None = None
    """What the save wrote. None while the directory has no checkpoint."""
    folders: Tree = field(default_factory=dict)
    """The folders in and above the save's files."""
    path: str = ""
    """What the trainer resumes from."""
    side: Tree = field(default_factory=dict)
    held: dict[str, str] = field(default_factory=dict)
    """Paths whose version on disk is not of this moment, and why. A stored version stays."""
    flawed: dict[str, str] = field(default_factory=dict)
    """Those of them that are not whole."""
    live: set[str] = field(default_factory=set)
    """Files that the trainer holds open. They are copied as they are."""
    databases: set[str] = field(default_factory=set)
    """SQLite files in use, which are copied through SQLite."""
    restless: set[str] = field(default_factory=set)
    """Files that change all the time, and are stored with a save but make no revision."""
    optional: set[str] = field(default_factory=set)
    """Older saves that are not uploaded again once retention has deleted them."""
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """What becomes of each earlier save, by its root."""
    follows_deletions: bool = True

    def of_the_save_alone(self) -> "Snapshot":
        """For revising an older checkpoint, whose side files stay as they were."""
        return Snapshot(self.candidate, self.folders, self.path, follows_deletions=False)


class SnapshotBuilder:
    def __init__(self, tracker: SaveTracker, is_stored: IsStored) -> None:
        self._tracker, self._is_stored = tracker, is_stored
        self._directory, self._labeller = tracker.directory, tracker.labeller
        self._tree = tracker.directory.tree
        self._ended = tracker.trainer == "succeeded"

    def confirmed(self, save: Save | None, later: list[Save]) -> Snapshot:
        """`later`: the saves after it whose files must stay out."""
        snapshot = Snapshot(save.complete if save else None)
        self._hold(snapshot, save, later)
        return self._fill(snapshot, save)

    def unconfirmed(self, save: Save | None) -> Snapshot:
        """All that is whole. Once the trainer has succeeded, the rest too."""
        candidate = (save and save.candidate) or Candidate(FIXED_NAME, {})
        whole = {
            path: stat
            for path, stat in candidate.files.items()
            if self._directory.has(path, stat) and self._is_fit(path, lenient=self._ended)
        }
        snapshot = Snapshot(replace(candidate, files=whole, pointers={}))
        return self._fill(snapshot, save, lenient=self._ended)

    def _is_fit(self, path: str, *, lenient: bool) -> bool:
        contents = self._directory.contents(path)
        return not contents.flaw or (lenient and not contents.unreadable)

    def _hold(self, snapshot: Snapshot, save: Save | None, later: list[Save]) -> None:
        tracker, held = self._tracker, snapshot.held
        for other in later:
            weighty = {path for part in other.parts.values() for path in part.files}
            for member in filter(
                None, (tracker.members.find(p.label) for p in other.parts.values())
            ):
                weighty |= member.paths if member.save is other else set()
            paths = [
                path
                for path in other.paths() | weighty
                if path in weighty or not self._is_timeless(path)
            ]
            held |= dict.fromkeys(paths, "it belongs to a save that is not confirmed")
        held |= dict.fromkeys(
            self._moved_away(save), "it was renamed to make way for the next save"
        )
        for path in save.unsettled if save else ():
            held[path] = "more files may belong with it"
        for path, write in tracker.scratch.present.items():
            lasted = self._ended and write.stat.size > 0
            if not lasted and (not save or write.at > save.after):
                held[path] = "it is there only while a save is under way"
        if save and save.parts and tracker.trainer not in ("succeeded", "unwatched"):
            for series, part in tracker.boundaries.between.items():
                if part.label.root:
                    leads = tracker.history.role(series) in ("leading", "part") or any(
                        part.label.is_named_after(each.label) for each in save.parts.values()
                    )
                else:
                    leads = not tracker.boundaries.is_frequent(series)
                if leads:
                    held |= dict.fromkeys(part.files, "it may be the beginning of the next save")
        if save and later:
            start = min(part.first.number or later[0].number for part in later[0].all_parts())
            for path in self._written_since(start, save):
                held.setdefault(path, "it was written after this save")

    def _moved_away(self, save: Save | None) -> list[str]:
        """The save comes back under its own names, so it must not come back under these too."""
        if save is None or self._ended or save.is_on(self._directory):
            return []
        return [path for path, number in self._tracker.retired.items() if number > save.number]

    def _written_since(self, number: int, save: Save) -> Iterator[str]:
        for path, written in self._tracker.written.items():
            stat = self._tree.get(path)
            if written < number or self._is_timeless(path):
                continue
            numbered = stat is None or self._labeller.label(path).root
            if numbered or (stat and replay.written_ns(stat) / 1e9 > save.ended):
                yield path

    def _is_timeless(self, path: str) -> bool:
        """Whether the file suits any save because none has written it, as with a run's id."""
        stat, label = self._tree.get(path), self._labeller.label(path)
        if stat is None or label.root or stat.kind == "link" or names.may_point(path, stat):
            return False
        if self._tracker.history.role(label.series) or names.is_state(path, stat):
            return False
        return names.is_settings(path) or not (label.meaning == "model" or path.endswith(".json"))

    def _fill(self, snapshot: Snapshot, save: Save | None, *, lenient: bool = False) -> Snapshot:
        tracker, candidate = self._tracker, snapshot.candidate
        paths = set(tracker.members.unnumbered)
        left_out = self._judge_members(snapshot, save) if save else set()
        for family in tracker.members.families.values():
            for member in family.values():
                if self._brings_folders(member, save) or member.save is None:
                    paths.update(self._files_of(member, save))
        if save and candidate:
            self._own(snapshot, save, snapshot.candidate or candidate)
        own = snapshot.candidate.files if snapshot.candidate else {}
        generated = snapshot.candidate.pointers if snapshot.candidate else {}
        for path in paths - left_out - own.keys() - generated.keys() - snapshot.held.keys():
            self._add_side(snapshot, path, lenient=lenient)
        for path, stat in own.items():
            if not self._is_stored(path, stat) and self._directory.has(path, stat):
                self._note_live(snapshot, path, stat)
        self._sort_folders(snapshot, save)
        return snapshot

    def _brings_folders(self, member: Member, save: Save | None) -> bool:
        """Whether a save wrote the member, other than a later save that is not complete."""
        other = member.save
        return other is not None and (
            save is None or other.number <= save.number or bool(other.complete)
        )

    def _files_of(self, member: Member, save: Save | None) -> set[str]:
        """An empty numbered folder may be the next save's, which a framework would prefer."""
        files = {path for path in member.paths if self._tree[path].kind != "dir"}
        is_earlier = member.save is not None and save is not None and member.number <= save.number
        return member.paths if is_earlier else files

    def _judge_members(self, snapshot: Snapshot, save: Save) -> set[str]:
        """Gives the paths that are left out."""
        tracker, candidate = self._tracker, snapshot.candidate
        needs = set(candidate.needs if candidate else ())
        left_out: set[str] = set()
        for member, verdict in tracker.members.verdicts(save, self._named(save), self._directory):
            other, label = member.save, member.label
            apart = label.strength == Strength.DECLARED and verdict.named
            if verdict.fate != "left out" and verdict.replaceable and (apart or tracker.nodes > 1):
                # As a checkpoint of its own it keeps the other nodes' shares.
                needs.update([other.name] if other and other.complete else ())
            if other and other.name in needs:
                verdict = Verdict("left out", "it is restored as a checkpoint of its own")
            snapshot.verdicts[label.root] = verdict
            if verdict.fate == "kept while stored":
                snapshot.optional |= member.paths
            elif verdict.fate == "left out" and other:
                whole = label.strength >= Strength.STEP or verdict.torn
                own = other.candidate.files if other.candidate else other.paths()
                left_out |= {
                    path
                    for path in member.paths
                    if whole or path in own or self._tree[path].kind == "dir"
                }
        if candidate:
            snapshot.candidate = replace(candidate, needs=tuple(sorted(needs)))
        return left_out

    def _named(self, save: Save) -> set[Member]:
        """The members that a link or a small file such as best.txt names."""
        tracker, own = self._tracker, save.candidate.files if save.candidate else {}
        texts = {*own, *save.paths()}
        texts.update(
            path
            for path in tracker.members.unnumbered
            if self._tree[path].kind == "link"
            or names.may_point(path, self._tree[path])
            or names.is_occasional(path)
        )
        words: set[str | int] = set()
        for path in texts:
            stat = self._tree.get(path)
            if stat and stat.kind != "dir" and not names.is_state(path, stat):
                own_pointer = names.may_point(path, stat) and path not in own
                moved_on = own_pointer and save.successor and self._has_moved_on(path, save)
                found = set(pointers.mentions(self._directory, path))
                if not (names.is_appended(path) or moved_on):
                    by_step = names.may_point(path, stat) or names.is_occasional(path)
                    words |= {word for word in found if by_step or isinstance(word, str)}
                    words.update(pointers.best_steps(self._directory, path))
        return {
            member
            for family in (tracker.members.families.values() if words else ())
            for member in family.values()
            if member.save
            and not words.isdisjoint((names.base(member.label.root), member.label.counter.step))
        }

    def _has_moved_on(self, pointer: str, save: Save) -> bool:
        return self._tracker.written.get(pointer, 0) > save.number

    def _own(self, snapshot: Snapshot, save: Save, candidate: Candidate) -> None:
        files, made = dict(candidate.files), dict(candidate.pointers)
        weighty = {path for part in save.parts.values() for path in part.files}
        for path, stat in candidate.files.items():
            if self._directory.has(path, stat):
                files[path] = self._tree[path]
            elif path not in weighty and path in self._tree and path not in snapshot.held:
                del files[path]  # Its new version is a side file.
        snapshot.follows_deletions = (
            all(self._directory.has(path, files[path]) for path in weighty & files.keys())
            or not save.stored
        )
        if save.successor and not save.stored:
            made |= self._earlier_pointers(candidate, snapshot)
        files = {path: stat for path, stat in files.items() if path not in made}
        snapshot.candidate = replace(candidate, files=files, pointers=made)

    def _earlier_pointers(self, candidate: Candidate, snapshot: Snapshot) -> dict[str, Pointer]:
        """A script's own pointer has moved on to a later save, and this one's was never stored."""
        made: dict[str, Pointer] = {}
        for later in reversed(self._tracker.saves[-3:]):
            named = later.candidate
            for path, stat in named.files.items() if named else ():
                old = candidate.files.get(path)
                kept = old is not None and (old.kind == "link" or self._is_stored(path, old))
                is_pointer = names.may_point(path, stat) and self._directory.has(path, stat)
                if named and is_pointer and path in snapshot.held and not kept:
                    pointer = pointers.retargeted(self._directory, path, named, candidate)
                    made |= {path: pointer} if pointer and named.name != candidate.name else {}
        return made

    def _add_side(self, snapshot: Snapshot, path: str, *, lenient: bool) -> None:
        stat = self._tree[path]
        if path.endswith(names.DATABASE_COMPANIONS):
            database = path.rpartition("-")[0]
            if database in self._tree and self._directory.contents(database).is_database:
                return
        if stat.kind == "file" and (
            path in self._tracker.held_open
            or f"{path}-wal" in self._tree
            or not self._is_stored(path, stat)
        ):
            flaw = self._note_live(snapshot, path, stat)
            ended = self._tracker.trainer in ("succeeded", "unwatched")
            # JSON Lines under the name .json do not parse, and neither does an empty file.
            excused = ended and flaw and path.endswith(".json") and not self._unreadable(path)
            if flaw and not (excused or (lenient and not self._unreadable(path))):
                snapshot.held[path] = snapshot.flawed[path] = f"it {flaw}"
                return
        if path in snapshot.databases:  # A write may reach only its log.
            log = self._tree.get(f"{path}-wal", stat)
            stat = stat._replace(mtime_ns=max(stat.mtime_ns, log.mtime_ns))
        elif self._is_restless(path):
            snapshot.restless.add(path)
        snapshot.side[path] = stat

    def _is_restless(self, path: str) -> bool:
        rewritten = self._tracker.rewrites[path] > 1 and not names.is_database(path)
        return rewritten or self._tracker.boundaries.is_frequent(self._labeller.label(path).series)

    def _unreadable(self, path: str) -> bool:
        return self._directory.contents(path).unreadable

    def _note_live(self, snapshot: Snapshot, path: str, stat: FileStat) -> str | None:
        """Gives the flaw of a file that cannot be stored as it is."""
        tracker, contents = self._tracker, self._directory.contents(path)
        logged = any(f"{path}{suffix}" in self._tree for suffix in names.DATABASE_COMPANIONS)
        if contents.is_database and (contents.flaw in (OPEN, CHANGING) or logged):
            snapshot.databases.add(path)
            return None
        if contents.flaw not in (OPEN, CHANGING):
            return (
                contents.flaw
                if contents.flaw != EMPTY or path.endswith(".json") or (names.is_state(path, stat))
                else None
            )
        last = tracker.boundaries.last
        since_before = last is not None and tracker.written.get(path, 0) < last.number
        mapped = self._labeller.rank(path, stat) < Rank.OCCASIONAL and (
            since_before or self._labeller.label(path).meaning == "buffer"
        )
        is_log = names.is_text(path) and not path.endswith(".json")
        stays_open = path in tracker.held_open or (contents.flaw == OPEN and mapped) or is_log
        if not stays_open or names.is_media(path) or names.may_point(path, stat):
            return contents.flaw
        tracker.held_open.update([path] if contents.flaw == OPEN and not is_log else ())
        snapshot.live.add(path)
        snapshot.restless.add(path)
        return None

    def _sort_folders(self, snapshot: Snapshot, save: Save | None) -> None:
        candidate, side = snapshot.candidate, snapshot.side
        for folder in {names.parent(path) for path in side} - {""}:
            side |= {
                path: self._tree[path] for path in (*parents(folder), folder) if path in self._tree
            }
        if not (candidate and save):
            return
        above = {folder for path in candidate.files for folder in parents(path)}
        inside = [
            path
            for path, stat in side.items()
            if stat.kind == "dir" and save.has_root(self._labeller.label(path).root)
        ]
        absent = FileStat("dir", 0, max((s.mtime_ns for s in candidate.files.values()), default=0))
        for path in (*above, *inside):
            snapshot.folders[path] = self._tree.get(path, absent._replace(mode=0o755))
            side.pop(path, None)
        snapshot.path = self._resume_path(snapshot, candidate)

    def _resume_path(self, snapshot: Snapshot, candidate: Candidate) -> str:
        name, state = candidate.name, [*candidate.state]
        if len(state) == 1 and self._labeller.label(state[0]).strength < Strength.PLAIN:
            # Some saves also make a numbered copy, which is a file. The path must be of one kind.
            folder = names.template(names.parent(state[0]))
            usages = (item for p in self._tracker.history.patterns for item in p.usage.items())
            if any(
                usage.role == "optional"
                and names.parent(series) == folder
                and "#" in names.base(series)
                for series, usage in usages
            ):
                return state[0]
        if name == FIXED_NAME:
            regular = (
                path
                for path, stat in {**snapshot.side, **candidate.files}.items()
                if stat.kind != "dir" and is_regular(path)
            )
            return patterns.common_folder(regular) or FIXED_NAME
        apart = patterns.keeps_optimizer_apart(state, self._labeller)
        if (name in candidate.files and not apart) or name in snapshot.folders:
            return name
        return patterns.common_folder(state or candidate.files) or FIXED_NAME


def is_regular(path: str) -> bool:
    """Whether the file would count as part of a checkpoint that is the whole directory."""
    return not (
        names.lies_in(path, names.SOURCES) or names.is_occasional(path) or names.is_media(path)
    )
