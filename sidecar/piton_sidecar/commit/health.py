"""Whether a checkpoint is healthy, from what was found in its files and in the one before."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from piton.run import Checkpoint, Entry, FileRecord
from piton.run.catalog import Files
from piton.run.choice import current
from piton.run.names import escape
from piton.transfer.content import MAX_FINDINGS
from piton_sidecar.disk.tree import FileStat
from piton_sidecar.layouts import names

_WEIGHT = re.compile(r"(^|[._/])(weights?|kernel|exp_avg(_sq)?|lora_[AB])(_[a-z]+_l\d+)?$")
_NOT_TRAINED = re.compile(
    r"(?<![a-z])(masks?|best|scores?|kth|metrics?|callbacks?|loops|history|stats|replay|loss(es)?"
    r"|grads?|found_inf|m(in|ax)_val|amax)(?![a-z])",
    re.IGNORECASE,
)
"""These hold infinities and NaN by design, or for a moment, as after an overflow in fp16."""

_MAX_LOOKUPS = 8
"""Each name of a tensor in a DCP shard costs a reading of the metadata."""

Namer = Callable[[str, str], str]
"""Gives a tensor's name for people, from its file's path and its name in the findings."""


@dataclass(frozen=True)
class Survey:
    """The findings of one save's files together. A tensor may move from one shard to another."""

    tensors: int
    nan: dict[str, str]
    """The path of each tensor's file."""
    infinite: dict[str, str]
    covers_most: bool


def survey(files: Files) -> Survey:
    state = [file for file in files.values() if _is_state(file)]
    found = [(f, f.content.findings) for f in state if f.content and f.content.findings]
    unread = (file.size for file in state if file.content and not file.content.findings)
    return Survey(
        tensors=sum(each.tensors for _, each in found),
        nan={name: file.path for file, each in found for name in each.nan},
        infinite={name: file.path for file, each in found for name in each.infinite},
        covers_most=sum(file.size for file, _ in found) > max(unread, default=0),
    )


def _is_state(file: FileRecord) -> bool:
    examined = bool(file.content and file.content.findings)
    weighty = examined or names.is_state(file.path, FileStat(file.kind, file.size, file.mtime_ns))
    return weighty and names.meaning(file.path) not in ("output", "buffer")


def judge(new: Survey, old: Survey | None, namer: Namer) -> tuple[bool | None, str | None]:
    """Whether it is healthy, and if not, why. `old` is of the last good checkpoint."""
    nan = {name: path for name, path in new.nan.items() if _is_trained(name)}
    infinite = {name: path for name, path in new.infinite.items() if _is_trained(name)}
    if old and old.tensors:
        # With more or fewer tensors than before, an infinity may belong to a new mask.
        alike = new.tensors == old.tensors
        fresh_nan, fresh_infinite = _added(nan, old.nan), _added(infinite, old.infinite | old.nan)
        fresh_infinite = fresh_infinite if alike else {}
    else:
        widespread = 2 * len(nan) > new.tensors
        fresh_nan = {n: p for n, p in nan.items() if widespread or _WEIGHT.search(n)}
        fresh_infinite = {}
    for what, fresh in (("NaN", fresh_nan), ("infinity", fresh_infinite)):
        models_first = sorted(fresh.items(), key=lambda item: names.meaning(item[1]) != "model")
        for found, path in models_first[:_MAX_LOOKUPS]:
            if _is_trained(name := namer(path, found)):
                others = f", and in {len(fresh) - 1} more" if len(fresh) > 1 else ""
                return False, escape(f"{what} in {name} of {path[-300:]}{others}")
    return (True if new.tensors and new.covers_most and not nan else None), None


def _is_trained(name: str) -> bool:
    return bool(_WEIGHT.search(name) or not _NOT_TRAINED.search(name))


def _added(now: dict[str, str], before: dict[str, str]) -> dict[str, str]:
    """Nothing, if the earlier list may have been cut."""
    added = {name: path for name, path in now.items() if name not in before}
    return added if len(before) < MAX_FINDINGS else {}


def assessed(
    listed: Sequence[Checkpoint],
    changed_id: str,
    files_of: Callable[[Checkpoint], Files],
    namer: Namer,
    *,
    fall_back: bool,
) -> list[Checkpoint]:
    """Judge the changed checkpoint, and the later ones for which it is the one before."""
    result = list(listed)
    first = next(index for index, each in enumerate(listed) if each.id == changed_id)
    for index, each in enumerate(listed[first:], first):
        if each.accepted or each.passed_over not in (None, "unhealthy"):
            continue
        new, old = survey(files_of(each)), None
        if (new.nan or new.infinite) and (before := _last_good(result[:index])):
            old = survey(files_of(before))
        healthy, defect = judge(new, old, namer)
        passed_over = "unhealthy" if defect and fall_back else None
        result[index] = each.but(healthy=healthy, defect=defect, passed_over=passed_over)
        if index > first and not (defect or each.defect):
            break
    return result


def warning(entry: Entry) -> str | None:
    newest, chosen = entry.newest, current(entry)
    if not (newest and chosen and (newest.defect or newest.nan_loss)) or newest.accepted:
        return None
    if not newest.defect:
        return f"the loss of {newest.title} is not finite; the last finite checkpoint is kept"
    news = f"{newest.title} is stored, but is unhealthy: it has {newest.defect}"
    if chosen.healthy is not False:
        return f"{news}; a restart resumes from {chosen.title}"
    good = _last_good(entry.checkpoints)
    return f"{news}; " + (f"{good.title} is kept" if good else "the run has no healthy checkpoint")


def _last_good(listed: Sequence[Checkpoint]) -> Checkpoint | None:
    good = (each for each in reversed(listed) if each.accepted or each.healthy is not False)
    return next((each for each in good if each.passed_over in (None, "suspect")), None)
