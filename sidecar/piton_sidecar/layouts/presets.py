"""The known layouts, and how `auto` picks one."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from piton.config.layout import Rules

GENERIC = "generic"


@dataclass(frozen=True)
class Preset:
    rules: Rules
    signs: tuple[re.Pattern[str], ...]
    hints: re.Pattern[str]


@cache
def presets() -> dict[str, Preset]:
    """In the order in which `auto` tries them."""
    import yaml  # A fresh start does not wait for it.

    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    text = Path(__file__).with_suffix(".yaml").read_text()
    return {
        name: Preset(
            Rules.model_validate(preset["rules"]),
            tuple(re.compile(sign, re.DOTALL) for sign in preset.get("signs", ["(?!)"])),
            re.compile(preset.get("hints", "(?!)"), re.DOTALL),
        )
        for name, preset in yaml.load(text, loader).items()
    }


@lru_cache(1 << 15)
def _clues(path: str) -> tuple[str, ...]:
    patterns = (p for preset in presets().values() for p in (*preset.signs, preset.hints))
    return tuple(pattern.pattern for pattern in patterns if pattern.search(f"/{path}"))


def suspects(paths: Iterable[str]) -> list[tuple[str, bool]]:
    """The presets that the paths suggest, likeliest first, each with whether it left its signs."""
    clues = {clue for path in paths for clue in _clues(path)}
    return [
        (name, sure)
        for name, preset in presets().items()
        if (sure := all(sign.pattern in clues for sign in preset.signs))
        or preset.hints.pattern in clues
    ]
