"""Matching keys against a glob."""

import re
from fnmatch import fnmatchcase


def matches_glob(key: str, pattern: str) -> bool:
    """As in a shell: `*` stays within one folder, and `**` stands for any number of them."""
    part, more, rest = pattern.partition("/")
    name, deeper, below = key.partition("/")
    if part == "**":
        return (
            not more or matches_glob(key, rest) or (bool(deeper) and matches_glob(below, pattern))
        )
    return fnmatchcase(name, part) and more == deeper and (not more or matches_glob(below, rest))


def only_stars(pattern: str) -> str:
    """The pattern in which `?` and `[` stand for themselves."""
    return re.sub(r"([?[])", r"[\1]", pattern)
