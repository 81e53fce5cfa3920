"""Files and links that name a save. Those that a layout declares are made anew for each."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from piton.coach_protocol import tf_state
from piton.config.layout import PointerFile
from piton_sidecar.layouts import names
from piton_sidecar.layouts.candidates import Candidate, Directory, Pointer, Problem

_RAY_LISTS = ("checkpoint_results", "checkpoint_report_indices")
_BEST_STEP = re.compile(r"best[-_ ]?(?:epoch|step|iter)[a-z]*\W{1,4}(\d{1,18})\b", re.IGNORECASE)
_WORD = re.compile(r"[\w.=+-]+")

Position = Callable[[str | int], int | None]
"""Of a save in the same folder, given by its name or step: below 0 if it is earlier than the one
in question, 0 for that one, and None if there is no such save."""


@dataclass
class Pointing:
    """How the declared pointers stand towards one save."""

    made: dict[str, Pointer] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    markers: list[str] = field(default_factory=list)
    """Pointers that mark this very save as complete."""
    needs: list[str] = field(default_factory=list)


def declared(
    save: Candidate,
    rules: Iterable[PointerFile],
    directory: Directory,
    position: Position,
    seen_links: set[str],
) -> Pointing:
    """`seen_links` are absent while the trainer replaces them."""
    pointing, name = Pointing(), names.base(save.name)
    for rule in rules:
        path = names.join(save.beside, rule.name)
        if rule.marks:
            named = position(_named_by(directory, path, rule.format))
            if named == 0:
                pointing.markers.append(path)
            elif named is None or named < 0:
                pointing.problems.append(Problem(f"{rule.name} does not name it yet"))
        if rule.format == "link":
            stat = directory.tree.get(path)
            if rule.marks or (stat.kind == "link" if stat else path in seen_links):
                pointing.made[path] = Pointer(target=name)
        elif rule.format == "tensorflow":
            time = min(stat.mtime_ns for stat in save.files.values()) // 10**9
            state = tf_state.CheckpointState(name, (name,), (float(time),), time - 1.0)
            pointing.made[path] = Pointer(tf_state.render(state))
        elif rule.format == "ray":
            _ray(save, path, directory, position, pointing)
        else:
            text = str(save.step) if rule.format == "step" else name
            pointing.made[path] = Pointer(text.encode(errors="surrogateescape"))
    return pointing


def _named_by(directory: Directory, path: str, form: str) -> str | int:
    if form == "tensorflow":
        state = directory.parse(path, tf_state.parse)
        return state.name if state else ""
    if form == "ray":
        snapshot = directory.parse(path, _ray_snapshot) or {}
        return _ray_name(snapshot.get("latest_checkpoint_result"))
    text = text_of(directory, path).rstrip("/")
    return int(text) if form == "step" and _is_number(text) else names.base(text)


def _ray(
    save: Candidate, path: str, directory: Directory, position: Position, pointing: Pointing
) -> None:
    """Ray refuses to resume unless every directory in its snapshot exists."""
    snapshot = directory.parse(path, _ray_snapshot)
    if snapshot is None:
        return
    results = snapshot["checkpoint_results"]
    listed = [_ray_name(result) for result in results]
    if names.base(save.name) not in listed:
        pointing.problems.append(Problem(f"{names.base(path)} does not list it"))
        return
    kept = [i for i, name in enumerate(listed) if (at := position(name)) is not None and at <= 0]
    pruned = snapshot | {"latest_checkpoint_result": results[listed.index(names.base(save.name))]}
    for key in _RAY_LISTS:
        if isinstance(items := snapshot.get(key), list) and len(items) == len(results):
            pruned[key] = [items[i] for i in kept]
    pointing.made[path] = Pointer(json.dumps(pruned).encode())
    pointing.needs += [names.join(save.beside, listed[i]) for i in kept]


def text_of(directory: Directory, path: str) -> str:
    """A link's target, or the text of a small file."""
    stat = directory.tree.get(path)
    if stat is None or stat.size > names.SMALL:
        return ""
    return (stat.target or directory.parse(path, _text) or "").strip("\ufeff \t\r\n")


def mentions(directory: Directory, path: str) -> Iterator[str | int]:
    """The names and the step that a script's own pointer could be giving."""
    text = text_of(directory, path)
    if _is_number(text):
        yield int(text)
    yield from (part for part in text.split("/") if part)
    yield from (word for word in _WORD.findall(text) if not word.isdecimal())


def best_steps(directory: Directory, path: str) -> Iterator[int]:
    """The numbers in a small file's entries such as `"best_epoch": 2`."""
    return map(int, _BEST_STEP.findall(text_of(directory, path)))


def retargeted(
    directory: Directory, path: str, named: Candidate, save: Candidate
) -> Pointer | None:
    """A script's own pointer to `named`, as it would have stood after the earlier `save`."""
    olds = {part for file in named.files for part in file.split("/")}
    news = sorted({part for file in save.files for part in file.split("/")})
    olds -= set(news)

    def twin(word: re.Match[str]) -> str:
        if word[0] in olds:
            alike = [new for new in news if names.template(new) == names.template(word[0])]
            return min(alike, key=lambda new: _differences(new, word[0]), default=word[0])
        if word[0].isdecimal() and word[0].lstrip("0") == str(named.step).lstrip("0"):
            return str(save.step).zfill(len(word[0]) if word[0].startswith("0") else 0)
        return word[0]

    if target := directory.tree[path].target:
        return Pointer(target=posixpath.normpath(_WORD.sub(twin, target)))
    text = directory.parse(path, _text)
    return Pointer(_WORD.sub(twin, text).encode(errors="surrogateescape")) if text else None


def _differences(first: str, second: str) -> int:
    """So that a link to one rank's file leads to the same rank's earlier file."""
    pairs = zip(re.findall(r"\d+", first), re.findall(r"\d+", second), strict=False)
    return sum(a != b for a, b in pairs)


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) <= 18


def _text(content: bytes) -> str:
    return content[: names.SMALL].decode(errors="surrogateescape")


def _ray_snapshot(content: bytes) -> dict[str, Any] | None:
    snapshot = json.loads(content)
    valid = isinstance(snapshot, dict) and isinstance(snapshot.get("checkpoint_results"), list)
    return dict(snapshot) if valid else None


def _ray_name(result: object) -> str:
    return str(result.get("checkpoint_dir_name")) if isinstance(result, dict) else ""
