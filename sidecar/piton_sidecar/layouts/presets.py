"""The known layouts, and how `auto` picks one."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files

import yaml

from piton.config.layout import Rules

GENERIC = "generic"


@dataclass(frozen=True)
class Preset:
    rules: Rules
    signs: re.Pattern[str]
    hints: re.Pattern[str]


@cache
def presets() -> dict[str, Preset]:
    """In the order in which `auto` tries them."""
    text = files(__package__).joinpath("presets.yaml").read_text()
    return {
        name: Preset(
            Rules.model_validate(preset["rules"]),
            re.compile(preset.get("signs", "(?!)"), re.DOTALL),
            re.compile(preset.get("hints", "(?!)"), re.DOTALL),
        )
        for name, preset in yaml.safe_load(text).items()
    }


@lru_cache(1 << 15)
def _clues(path: str) -> tuple[tuple[str, bool], ...]:
    return tuple(
        (name, sure)
        for name, preset in presets().items()
        for sure, pattern in ((True, preset.signs), (False, preset.hints))
        if pattern.search(f"/{path}")
    )


def suspects(paths: Iterable[str]) -> list[tuple[str, bool]]:
    """The presets that the paths suggest, likeliest first, each with whether it left a sign."""
    clues = {clue for path in paths for clue in _clues(path)}
    found = [(name, (name, True) in clues) for name in presets()]
    return [clue for clue in found if clue in clues]
