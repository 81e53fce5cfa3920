"""How runs and checkpoints are shown."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import click

from piton.config import Best
from piton.errors import ConfigError
from piton.run import Checkpoint
from piton_sidecar.logs import inert

_LOWER_IS_BETTER = ("loss", "error", "perplexity", "ppl", "wer", "mse", "mae")


def echo(*lines: str) -> None:
    """Names come from a bucket or a disk, and must not drive the terminal."""
    click.echo("\n".join(map(inert, lines)))


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def describe(checkpoint: Checkpoint, run_url: str) -> dict[str, Any]:
    fields = checkpoint.model_dump(
        mode="json", include={"id", "name", "step", "metrics", "bytes", "time"}
    )
    fields |= {"passedOver": checkpoint.passed_over} if checkpoint.passed_over else {}
    return fields | {"url": f"{run_url}/checkpoints/{checkpoint.id}"}


def size(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def age(time: datetime) -> str:
    return duration(max(0, int((datetime.now(UTC) - time).total_seconds())))


def duration(seconds: int) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length}{unit}"
    return f"{seconds}s"


def criterion(
    checkpoints: Sequence[Checkpoint], metric: str | None, mode: Literal["min", "max"] | None
) -> Best | None:
    """Without a metric: a loss, validation's first. No other metric's direction is guessed."""
    names = sorted({name for each in checkpoints for name in each.metrics})
    if metric is None:
        losses = [name for name in names if _is_a_loss(name)]
        losses.sort(key=lambda name: ("val" not in name.lower(), len(name)))
        return Best(metric=losses[0], mode=mode or "min") if losses else None
    if metric not in names:
        raise ConfigError(f"no checkpoint has {metric!r}; they have: {', '.join(names) or 'none'}")
    if mode is None and not _is_a_loss(metric):
        raise ConfigError(f"say with --mode whether the best {metric} is the min or the max")
    return Best(metric=metric, mode=mode or "min")


def _is_a_loss(name: str) -> bool:
    return name.lower().replace("/", "_").rpartition("_")[2] in _LOWER_IS_BETTER
