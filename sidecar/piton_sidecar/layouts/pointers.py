"""Files that name the newest checkpoint: read as markers, and made anew for each save."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from piton.coach_protocol import tf_state
from piton.config.layout import PointerFile, Rules
from piton_sidecar.layouts import names
from piton_sidecar.layouts.grouping import Groups, may_point
from piton_sidecar.layouts.model import Evidence, Pointer, Problem
from piton_sidecar.layouts.saves import FIXED, Save

_RAY_LISTS = ("checkpoint_results", "checkpoint_report_indices")


@dataclass
class Pointing:
    """How the pointers stand towards one save."""

    made: dict[str, Pointer] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    doubts: list[Problem] = field(default_factory=list)
    """Problems with a pointer that no rule declares. They lapse when the trainer moves on."""
    markers: list[str] = field(default_factory=list)
    """Pointers that mark this very save as complete."""
    needs: list[str] = field(default_factory=list)


class Pointers:
    def __init__(
        self, evidence: Evidence, rules: Rules, groups: Groups, known: Sequence[str]
    ) -> None:
        """`known`: the pointers of the last commit, which are absent while they are replaced."""
        self._evidence, self._rules, self._known = evidence, rules, known
        self._saves = groups.saves
        self._position = {save.name: index for index, save in enumerate(groups.saves)}
        self._named: dict[str, Save | None] = {}
        self._by_name = {
            names.base(p): s for s in groups.saves for p in _roots(s) if s.name != FIXED
        }
        self._by_step = {save.step: save for save in groups.saves}
        declared = {rule.name for rule in rules.pointers}
        self._own = {
            path: save
            for path, entry in groups.rest.items()
            if may_point(path, entry) and (save := self._follow(path))
        }
        self._unsettled = [
            path for path in known if path not in self._own and names.base(path) not in declared
        ]
        self.paths = {*groups.pointers, *self._own} | {
            path
            for path in self._unsettled
            if path in groups.rest and may_point(path, groups.rest[path])
        }

    def towards(self, save: Save) -> Pointing:
        pointing = Pointing()
        for rule in self._rules.pointers:
            self._declared(save, rule, pointing)
        for path, named in self._own.items():
            pointing.made[path] = self._retarget(path, named, save)
            if self._position[named.name] < self._position[save.name]:
                pointing.doubts.append(Problem(f"{path} still names {named.name}"))
        pointing.doubts += [Problem(f"{path} names no checkpoint") for path in self._unsettled]
        return pointing

    def linked(self, paths: Sequence[str]) -> list[str]:
        """The saves to which other links lead, such as `best`."""
        links = (path for path in paths if self._evidence.tree[path].kind == "link")
        return [save.name for path in links if (save := self._follow(path))]

    def _declared(self, save: Save, rule: PointerFile, pointing: Pointing) -> None:
        path = names.join(save.beside, rule.name)
        if rule.marks:
            named = self._read(path, rule)
            if named is save:
                pointing.markers.append(path)
            elif named is None or self._position[named.name] < self._position[save.name]:
                pointing.problems.append(Problem(f"{rule.name} does not name it yet"))
        name = names.base(save.name)
        if rule.format == "link":
            entry = self._evidence.tree.get(path)
            if rule.marks or (entry.kind == "link" if entry else path in self._known):
                pointing.made[path] = Pointer(target=name)
        elif rule.format == "tensorflow":
            time = max(entry.mtime_ns for entry in save.entries.values()) // 10**9
            state = tf_state.CheckpointState(name, (name,), (float(time),), time - 1.0)
            pointing.made[path] = Pointer(tf_state.render(state))
        elif rule.format == "ray":
            self._ray(save, path, pointing)
        else:
            text = str(save.step) if rule.format == "step" else name
            pointing.made[path] = Pointer(text.encode(errors="surrogateescape"))

    def _read(self, path: str, rule: PointerFile) -> Save | None:
        if path not in self._named:
            text = self._name_in(path, rule.format)
            near = (save for save in self._saves if save.beside == names.parent(path))
            if rule.format == "step":
                named = (save for save in near if str(save.step) == (text.lstrip("0") or text[:1]))
            else:
                named = (save for save in near if names.base(save.name) == names.base(text))
            self._named[path] = next(named, None)
        return self._named[path]

    def _name_in(self, path: str, form: str) -> str:
        if form == "link":
            entry = self._evidence.tree.get(path)
            return ((entry and entry.target) or "").rstrip("/")
        if form == "tensorflow":
            state = self._evidence.parse(path, tf_state.parse)
            return state.name if state else ""
        if form == "ray":
            snapshot = self._evidence.parse(path, _ray_snapshot) or {}
            return _ray_name(snapshot.get("latest_checkpoint_result"))
        return (self._evidence.parse(path, _text) or "").strip("\ufeff \t\r\n").rstrip("/")

    def _ray(self, save: Save, path: str, pointing: Pointing) -> None:
        """Ray refuses to resume unless every directory in its snapshot exists."""
        snapshot = self._evidence.parse(path, _ray_snapshot)
        if snapshot is None:
            return
        results = snapshot["checkpoint_results"]
        listed = [names.join(save.beside, _ray_name(result)) for result in results]
        position = self._position[save.name]
        if save.name not in listed:
            pointing.problems.append(Problem(f"{names.base(path)} does not list it"))
            return
        kept = [
            i for i, name in enumerate(listed) if self._position.get(name, position + 1) <= position
        ]
        pruned = snapshot | {"latest_checkpoint_result": results[listed.index(save.name)]}
        for key in _RAY_LISTS:
            if isinstance(items := snapshot.get(key), list) and len(items) == len(results):
                pruned[key] = [items[i] for i in kept]
        pointing.made[path] = Pointer(json.dumps(pruned).encode())
        pointing.needs += [listed[i] for i in kept]

    def _follow(self, path: str) -> Save | None:
        """The save that a script's own pointer names."""
        entry = self._evidence.tree[path]
        text = (entry.target or self._evidence.parse(path, _text) or "").strip("\ufeff \t\r\n")
        if entry.kind == "file" and text.isdecimal() and len(text) <= 18:
            return self._by_step.get(int(text))
        words = [names.base(text.rstrip("/")), *re.findall(r"[\w.=+-]+", text)]
        exact = (word for i, word in enumerate(words) if i == 0 or not word.isdecimal())
        return next((self._by_name[word] for word in exact if word in self._by_name), None)

    def _retarget(self, path: str, named: Save, save: Save) -> Pointer:
        entry = self._evidence.tree[path]
        text = entry.target or self._evidence.parse(path, _text) or ""
        twins = {names.template(root): root for root in _roots(save)}
        renames = {
            names.base(root): twins.get(names.template(root), save.name) for root in _roots(named)
        }
        if entry.kind == "link":
            parts = text.rstrip("/").split("/")
            at = max((i for i, part in enumerate(parts) if part in renames), default=len(parts))
            root = renames[parts[at]] if at < len(parts) else save.name
            target = posixpath.relpath(f"/{root}", f"/{names.parent(path)}")
            return Pointer(target="/".join([target, *parts[at + 1 :]]))
        return Pointer(_rename(text, renames, named, save).encode(errors="surrogateescape"))


def _roots(save: Save) -> list[str]:
    return [save.name, *(path for path in save.entries if names.parent(path) not in save.entries)]


def _rename(text: str, renames: Mapping[str, str], named: Save, save: Save) -> str:
    def replace(word: re.Match[str]) -> str:
        if word[0] in renames:
            return names.base(renames[word[0]])
        if word[0].isdecimal() and word[0].lstrip("0") == str(named.step).lstrip("0"):
            return str(save.step).zfill(len(word[0]) if word[0].startswith("0") else 0)
        return word[0]

    return text if named is save else re.sub(r"[\w.=+-]+", replace, text)


def _text(content: bytes) -> str:
    return content[: names.SMALL].decode(errors="surrogateescape")


def _ray_snapshot(content: bytes) -> dict[str, Any] | None:
    snapshot = json.loads(content)
    valid = isinstance(snapshot, dict) and isinstance(snapshot.get("checkpoint_results"), list)
    return dict(snapshot) if valid else None


def _ray_name(result: object) -> str:
    return str(result.get("checkpoint_dir_name")) if isinstance(result, dict) else ""
