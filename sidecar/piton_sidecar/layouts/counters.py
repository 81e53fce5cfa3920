"""Which number in a name counts saves, as against a rank, a seed or a model's size."""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from piton_sidecar.layouts import names

_NUMBER = re.compile(r"([a-z]*)([-_=. ]?)(?<!\d)(?<!\d\.)(\d{1,18})(?!\d|\.\d|-of-)(?=_?([a-z]*))")
_TIME = r"[0-2]\d[-_:h]?[0-5]\d([-_:m]?[0-5]\d)?([-_.+]\d{1,6})?"
_DATE = re.compile(
    rf"(?<!\d)(20\d\d[-_]?[01]\d[-_]?[0-3]\d([-_+t ]?{_TIME})?|1\d{{9}}(\d{{3}}|\.\d+)?)(?!\d)"
    r"|^[0-2]\d[-_:][0-5]\d[-_:][0-5]\d$"
)
_SECOND_NUMBER = re.compile(r"[-_](\d{2,18})(?![\da-z]|\.\d|-of-)")
_SLOT = re.compile(r"(ckpt|checkpoint|slot|save|state|model)[-_.](a|b|c|even|odd|ping|pong)\b")
_NEVER = re.compile(r".*\.distcp|__\d+\.metadata|random_states_\d+\.pkl")
_STEP_WORDS = (
    {"step", "steps", "globalstep", "timestep", "timesteps"},
    {"iter", "iters", "iteration", "it", "itr", "update", "updates", "batch", "ba"},
    {"epoch", "epochs", "ep", "episode", "gen", "generation", "round"},
    {"checkpoint", "ckpt", "chkpt", "save", "snapshot", "state"},
)
_PART_WORDS = frozenset(
    {"rank", "r", "proc", "process", "worker", "node", "host", "gpu", "device"}
    | {"tp", "pp", "dp", "mp", "shard", "part", "layer", "of", "states"}
)
_RUN_WORDS = frozenset(
    {"seed", "fold", "version", "v", "run", "trial", "exp", "size", "lr", "bs", "split", "task"}
    | {"stage", "resnet", "vgg", "gpt", "llama", "densenet", "vit", "bert", "yolo", "cifar"}
)
_METRIC_WORDS = frozenset(
    {"val", "valid", "train", "test", "loss", "acc", "accuracy", "score", "f", "e", "global"}
)


class Strength(IntEnum):
    """How surely a number counts saves."""

    NONE = 0
    DATE = 1
    PLAIN = 2
    STEP = 3
    DECLARED = 4


class Counter(NamedTuple):
    order: tuple[int, ...]
    """Sorts the saves of one series."""
    step: int | None
    strength: Strength
    family: str
    """The name without what changes from save to save."""
    labelled: bool = True
    """A word says what its last number is. One without may yet be a rank or a model's index."""


@lru_cache(names.CACHED)
def counter_in(name: str) -> Counter | None:
    """The number that counts saves in one component of a path, if there is one."""
    lower = name.lower()
    if _NEVER.fullmatch(lower):
        return None
    date = _DATE.search(lower)
    outside = (m for m in _NUMBER.finditer(lower) if not (date and _within(m.start(3), date)))
    found = list(outside)
    if counter := _labelled(name, found):
        return counter
    if date:
        stamp = int(re.sub(r"\D", "", date[0])[:20].ljust(20, "0"))
        return Counter((stamp,), None, Strength.DATE, _family(name, date.start()))
    for match in found:
        word, separator, digits = match[1], match[2], match[3]
        attached = word and not separator and word not in ("model", "weights", "e")
        is_other = word in _PART_WORDS or word in _RUN_WORDS or len(match[4]) == 1
        if not (attached or is_other or len(digits) > 12):
            family = _family(name, match.start(3))
            return Counter((int(digits),), int(digits), Strength.PLAIN, family, labelled=False)
    if slot := _SLOT.search(lower):
        family = f"{name[: slot.start(2)]}?{name[slot.end(2) :]}"
        return Counter((sum(slot[2].encode()) % 16,), None, Strength.PLAIN, family, labelled=False)
    return None


def _within(position: int, match: re.Match[str]) -> bool:
    return match.start() <= position < match.end()


def _labelled(name: str, found: list[re.Match[str]]) -> Counter | None:
    """`epoch_2_step_500` is step 500, and is sorted by both numbers."""
    ranked = [(rank, match) for match in found if (rank := _step_rank(match)) is not None]
    if not ranked:
        return None
    order = tuple(int(match[3]) for _, match in ranked)
    step = int(min(ranked, key=lambda pair: pair[0])[1][3])
    family = _family(name, ranked[0][1].start(3))
    second = _SECOND_NUMBER.match(name.lower(), ranked[-1][1].end())
    if second and int(second[1]) > step and min(ranked, key=lambda pair: pair[0])[0] >= 4:
        more = int(second[1])  # fairseq's checkpoint_<epoch>_<updates>.pt
        return Counter((*order, more), more, Strength.STEP, family, labelled=False)
    return Counter(order, step, Strength.STEP, family)


def _step_rank(match: re.Match[str]) -> int | None:
    """Low for the words that most surely mean a step. The word may follow the number."""
    before, after = match[1], match[4]
    for rank, words in enumerate(_STEP_WORDS):
        if before in words:
            return 2 * rank
    if after and before not in _PART_WORDS and before not in _RUN_WORDS:
        followed = not match.string[match.end() :].partition(after)[2].lstrip("-_=")[:1].isdigit()
        for rank, words in enumerate(_STEP_WORDS[:3]):
            if after in words and followed:
                return 2 * rank + 1
    return None


def _family(name: str, start: int) -> str:
    """From the counter on, numbers vary with the save, unless a word says that they name a run."""

    def blank(match: re.Match[str]) -> str:
        word = match[1].lower()
        varies = word in _PART_WORDS or word in _METRIC_WORDS or match.end() > start
        return f"{match[1]}{match[2]}#" if varies and word not in _RUN_WORDS else match[0]

    return re.sub(r"([A-Za-z]*)([-_=. ]{0,2})\d+(\.\d+)?(e-?\d+)?", blank, name)


def without_parts(path: str) -> str:
    """The path with its ranks and shard numbers blanked."""

    def blank(match: re.Match[str]) -> str:
        return f"{match[1]}{match[2]}#" if match[1].lower() in _PART_WORDS else match[0]

    path = re.sub(r"\d+-of-\d+|__\d+(_\d+)?(?=\.)", "#", path)
    return re.sub(r"([A-Za-z]+)([-_=. ]?)\d+", blank, path)


def only_counts(name: str) -> bool:
    """Whether the name says nothing but its step and score, as `epoch_3.pt` or `100` do."""
    words = set(re.findall(r"[a-z]+", re.sub(r"(\.[a-z][a-z0-9]*)+$", "", name.lower())))
    return words <= _METRIC_WORDS.union(_PART_WORDS, *_STEP_WORDS) - {"batch", "episode", "shard"}
