"""Options that several commands share, and their way into the settings."""

from collections.abc import Callable
from typing import Any, TypeVar

import click
from pydantic import BaseModel, ValidationError

from piton.config import Storage, explain
from piton.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=BaseModel)

POSITIVE = click.IntRange(min=1)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
layout = click.option("--layout", metavar="NAME", help="A preset, such as huggingface. [auto]")
marker = click.option(
    "--marker", metavar="GLOB", help="The file that each save writes last, such as DONE."
)
unfenced = click.option(
    "--allow-unfenced", is_flag=True, default=None, help="Accept a store without put-if-absent."
)
metric = click.option("--metric", help="The metric that decides which is best, such as eval_loss.")
mode = click.option(
    "--mode", type=click.Choice(["min", "max"]), help="Whether lower or higher is better. [min]"
)


def keep(function: F) -> F:
    """Adds the arguments of `keep_settings`."""
    for option in (
        mode,
        metric,
        click.option("--keep-best", type=POSITIVE, metavar="N", help="Keep the N best."),
        click.option(
            "--keep-every-steps", type=POSITIVE, metavar="N", help="Keep one for every N steps."
        ),
        click.option("--keep-last", type=POSITIVE, metavar="N", help="Keep the N newest."),
    ):
        function = option(function)
    return function


def keep_settings(
    keep_last: int | None,
    keep_every_steps: int | None,
    keep_best: int | None,
    metric: str | None,
    mode: str | None,
) -> dict[str, Any] | None:
    if bool(keep_best) != bool(metric) or (mode and not metric):
        raise ConfigError("--keep-best and --metric go together, and --mode needs both")
    best = {"count": keep_best, "metric": metric, "mode": mode}
    return given({"last": keep_last, "everySteps": keep_every_steps, "best": best}) or None


def layout_settings(layout: str | None, marker: str | None) -> dict[str, Any] | None:
    if layout and marker:
        raise ConfigError("--layout and --marker exclude each other; a preset has its own marker")
    return given({"preset": layout, "rules": {"marker": marker}}) or None


def given(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the flags that were left out, and without sections that this leaves empty."""
    nested = {k: given(v) if isinstance(v, dict) else v for k, v in settings.items()}
    return {key: value for key, value in nested.items() if value is not None and value != {}}


def storage_at(url: str, *, allow_unfenced: bool | None = None) -> Storage:
    """Under `kubectl piton`, with the rest of the job's storage settings."""
    context = click.get_current_context(silent=True)
    job = context.find_object(Storage) if context else None
    flags = given({"url": url, "allowUnfenced": allow_unfenced})
    return validated(Storage, (job.model_dump() if job else {}) | flags)


def validated(model: type[M], settings: object, source: str = "") -> M:
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        raise ConfigError(f"{source}: {explain(error)}".removeprefix(": ")) from None
