"""File names as keys, and the ids of what a writer stores."""

import os
import posixpath
import re
from itertools import accumulate

import xxhash

MAX_SEGMENT_BYTES = 255
MAX_KEY_BYTES = 400
"""What S3's 1,024 leave for a path, after the longest prefix and id."""
MAX_PATH_BYTES = 4096
MAX_DEPTH = 64

# The bytes that `escape` can write as %XX. Any other `%` is literal, so most names are their keys.
_ESCAPED = r"%([01][0-9A-F]|25|5C|7F|[89A-F][0-9A-F])"
_ID = re.compile(r"([0-9]{6,12})-([0-9]{6,12})-[A-Za-z0-9_=.+-]{1,64}")
ID_PATTERN = f"^{_ID.pattern}$"


def escape(path: str) -> str:
    """A path as printable UTF-8, whatever bytes it has."""
    if "%" in path:
        path = re.sub(_ESCAPED, r"%25\1", path)
    if path.isprintable() and "\\" not in path:
        return path
    return "".join(char if char.isprintable() and char != "\\" else _percent(char) for char in path)


def _percent(char: str) -> str:
    return "".join(f"%{byte:02X}" for byte in char.encode(errors="surrogateescape"))


def unescape(text: str) -> str:
    if "%" not in text:
        return text
    raw = re.sub(_ESCAPED.encode(), lambda found: bytes([int(found[1], 16)]), text.encode())
    return raw.decode(errors="surrogateescape")


def key_for(path: str) -> str:
    """The path itself, unless some store cannot hold it."""
    key = escape(path)
    parts = key.split("/")
    fits = len(key.encode()) <= MAX_KEY_BYTES and all(
        # MinIO strips blanks before it looks for dots, and keeps its own data in xl.meta.
        len(part.encode()) <= MAX_SEGMENT_BYTES and part.strip() not in ("", ".", "..", "xl.meta")
        for part in parts
    )
    return key if fits else f".piton/{xxhash.xxh3_128_hexdigest(key.encode())}"


def stays_inside(path: str) -> bool:
    """Whether a relative path names something below its root, in exactly one way."""
    parts = path.split("/")
    return (
        "\0" not in path
        and len(os.fsencode(path)) <= MAX_PATH_BYTES
        and len(parts) <= MAX_DEPTH + 3  # A key is a path below two folders.
        and not {"", ".", ".."} & set(parts)
        and parts[0] != ".piton"
    )


def link_stays_inside(path: str, target: str) -> bool:
    """Only leading `..` are allowed: a later one could climb out through another link."""
    reached = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
    return (
        target == posixpath.normpath(target)
        and not posixpath.isabs(target)
        and (reached == "." or stays_inside(reached))
    )


def parents(path: str) -> list[str]:
    """`a/b/c` gives `a` and `a/b`."""
    return list(accumulate(path.split("/")[:-1], "{}/{}".format))


def make_id(epoch: int, counter: int, name: str) -> str:
    label = re.sub(r"[^A-Za-z0-9_=.+-]+", "_", name)[-64:].strip(".") or "_"
    return f"{epoch:06}-{counter:06}-{label}"


def epoch_of(name: str) -> int | None:
    """None for a name that is no id, and so is not ours to touch."""
    found = _ID.fullmatch(name)
    return int(found[1]) if found else None


def age_of(owner_id: str) -> tuple[int, int]:
    """Sorts ids in the order in which they were made."""
    found = _ID.fullmatch(owner_id)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def id_in(key: str) -> str:
    """The id in `checkpoints/<id>/…`, `files/<id>/…` or `manifests/<id>/…`."""
    return key.split("/", 2)[1]
