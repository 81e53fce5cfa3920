"""The known layouts, and the signs by which each is recognised."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from piton.config.layout import Rules

GENERIC = "generic"


@dataclass(frozen=True)
class KnownLayout:
    rules: Rules
    signs: tuple[re.Pattern[str], ...]
    hints: re.Pattern[str]


@cache
def presets() -> dict[str, KnownLayout]:
    """In the order in which `auto` tries them."""
    import yaml  # A fresh start does not wait for it.

    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    text = Path(__file__).with_suffix(".yaml").read_text()
    return {
        name: KnownLayout(
            Rules.model_validate(preset["rules"]),
            tuple(re.compile(sign, re.DOTALL) for sign in preset.get("signs", ["(?!)"])),
            re.compile(preset.get("hints", "(?!)"), re.DOTALL),
        )
        for name, preset in yaml.load(text, loader).items()
    }


@lru_cache(1 << 15)
def clues_in(path: str) -> tuple[str, ...]:
    patterns = (p for preset in presets().values() for p in (*preset.signs, preset.hints))
    return tuple(pattern.pattern for pattern in patterns if pattern.search(f"/{path}"))


def likely_presets(clues: Collection[str]) -> list[tuple[str, bool]]:
    """The presets that the clues suggest, likeliest first, each with whether it left its signs."""
    return [
        (name, sure)
        for name, preset in (presets().items() if clues else ())
        if (sure := all(sign.pattern in clues for sign in preset.signs))
        or preset.hints.pattern in clues
    ]
