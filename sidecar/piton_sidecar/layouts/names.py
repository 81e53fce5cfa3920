"""What a file's name suggests: temporary, a log, training state, a step number."""

import fnmatch
import re
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from piton_sidecar.disk.tree import FileStat

SMALL = 4096
"""Up to this size, buffered text reaches a file in one write."""

_CACHED = 1 << 15

TEMPORARY = (
    *(".tmp??????", "*.tmp", "*.tmp.*", "*.tmp-*", "*_tmp", "*-tmp", "*.temp", "*.tempstate*"),
    *("*[0-9]_temp", "*.ckpt_temp", "checkpoint.tmp*", "*.orbax-checkpoint-tmp*", ".nfs[0-9a-f]*"),
    *("tmp[-_.]*[0-9]", "tmp[-_.]*.pt", "*_tmp.pt", "tmp" + "[a-z0-9_]" * 8, ".tmp[-_.]*"),
    *("*.partial", "*.part"),
)
EVENTS = ("events.out.tfevents.*",)
LOGS = (
    *EVENTS,
    *("*.log", "log.txt", "logs.txt", "*[-_]log.txt", "log.jsonl", "*[-_]log.jsonl", "nohup.out"),
    *("metrics.jsonl", "metrics.csv", "progress.csv", "*monitor.csv", "log.csv", "*[-_]log.csv"),
    *("history.csv", "wandb"),
)

_STATE = re.compile(
    r"\.(pth?|bin|ckpt|safetensors|pkl|pickle|np[yz]|h5|hdf5|keras|msgpack|zip|tar|joblib|distcp"
    r"|pdparams|pdopt|eqx|state|data-\d+-of-\d+)(\.(gz|bz2|xz|zst|lz4))?$"
)
_TEXT = re.compile(r"\.(txt|jsonl?|[ct]sv|ya?ml|toml|ini|cfg|md|py|sh|html|out|err)$")
_MEDIA = re.compile(r"\.(png|jpe?g|gif|webp|svg|pdf|wav|mp[34]|flac|webm|avi)$", re.IGNORECASE)
_SETTINGS = re.compile(
    r"config|args|hparams|params\.json|settings|variant|run.?id|wandb|tokeniz|vocab|readme"
    r"|\.(ya?ml|toml|ini|cfg|md|py|sh|pid|lock)$",
    re.IGNORECASE,
)
SOURCES = ("*.py", "*.pyc", "*.ipynb", "*.sh", "*.md", ".git", ".venv", "__pycache__")
_OCCASIONAL = re.compile(r"(?<![a-z])best", re.IGNORECASE)

_NUMBER = re.compile(r"([a-z]*)([-_=. ]?)(?<!\d)(?<!\d\.)(\d{1,18})(?!\d|\.\d|-of-)(?=_?([a-z]*))")
_DATE = re.compile(r"20\d\d[-_]?[01]\d[-_]?[0-3]\d(?!\d)")
_STEP_WORDS = (
    {"step", "steps", "globalstep", "timestep", "timesteps"},
    {"iter", "iters", "iteration", "it", "itr", "update", "updates", "batch", "ba"},
    {"epoch", "epochs", "ep", "episode", "gen", "generation", "round"},
    {"checkpoint", "ckpt", "chkpt", "save", "snapshot", "state"},
)
_PART_WORDS = frozenset(
    {"rank", "proc", "process", "worker", "node", "host", "gpu", "device", "tp", "pp", "dp", "mp"}
    | {"shard", "part", "layer", "of", "chunk"}
)
_RUN_WORDS = frozenset(["seed", "fold", "version", "v", "run", "trial", "exp", "size", "lr", "bs"])


class Strength(IntEnum):
    """How surely a number counts saves."""

    DATE = 1
    PLAIN = 2
    STEP = 3


class Number(NamedTuple):
    value: int
    strength: Strength


@lru_cache(256)
def compiled(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(glob) for glob in globs) or "(?!)")


def matches(name: str, globs: Iterable[str]) -> bool:
    return compiled(tuple(globs)).match(name) is not None


@lru_cache(_CACHED)
def lies_in(path: str, globs: tuple[str, ...]) -> bool:
    """Whether a glob matches the path, its name, or a directory above it."""
    folder, _, name = path.rpartition("/")
    return matches(name, globs) or matches(path, globs) or bool(folder and lies_in(folder, globs))


def base(path: str) -> str:
    return path.rpartition("/")[2]


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


def is_text(path: str) -> bool:
    return _TEXT.search(path) is not None


def is_media(path: str) -> bool:
    return _MEDIA.search(path) is not None


def is_state(path: str, entry: FileStat) -> bool:
    """Whether it looks like weights or other training state."""
    if entry.kind != "file":
        return False
    return bool(_STATE.search(path)) or (
        entry.size > SMALL and not is_text(path) and not is_media(path)
    )


def is_settings(path: str) -> bool:
    """Whether it looks like something that a trainer writes before it has trained."""
    return _SETTINGS.search(base(path)) is not None


def is_occasional(path: str) -> bool:
    return _OCCASIONAL.search(path) is not None


@lru_cache(_CACHED)
def is_part(path: str) -> bool:
    """Whether it looks like one of several files that are written side by side."""
    words = {found[1] for found in _NUMBER.finditer(path.lower())}
    return bool(words & (_PART_WORDS | {"states"})) or path.endswith(".distcp")


@lru_cache(_CACHED)
def number_in(name: str) -> Number | None:
    """The number that counts saves in one component of a path, as against ranks or sizes."""
    if name.endswith(".distcp") or re.fullmatch(r"__\d+\.metadata|random_states_\d+\.pkl", name):
        return None
    found = list(_NUMBER.finditer(name.lower()))
    for words in _STEP_WORDS:
        for match in found:
            if match[1] in words and not _DATE.match(name, match.start(3)):
                return Number(int(match[3]), Strength.STEP)
        for match in found:
            if match[4] in words and match[1] not in _PART_WORDS:
                return Number(int(match[3]), Strength.STEP)
    if date := _DATE.search(name) or re.search(r"20\d{12}", name):
        return Number(
            int(re.sub(r"\D", "", name[date.start() :])[:20].ljust(20, "0")), Strength.DATE
        )
    for match in found:
        word, separator, digits = match[1], match[2], match[3]
        attached = word and not separator and word not in ("model", "weights", "e")
        if not attached and word not in _PART_WORDS | _RUN_WORDS and len(match[4]) != 1:
            return Number(int(digits), Strength.STEP if digits == name else Strength.PLAIN)
    return None


@lru_cache(_CACHED)
def template(path: str) -> str:
    """The path with its numbers and hashes blanked, so that it is the same in every save."""
    return re.sub(r"[0-9a-f]{16,}|\d+(\.\d+)?(e-?\d+)?", "#", path)
