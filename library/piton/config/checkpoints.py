"""What to do with the checkpoint directory."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from piton.config.base import Directory, Settings
from piton.config.layout import Layout
from piton.config.storage import Url


class Best(Settings):
    """Keep the checkpoints with the best value of a metric."""

    count: int = Field(1, ge=1)
    """How many to keep."""

    metric: str = Field(min_length=1, max_length=256)
    """The metric's name as the framework records it, such as eval_loss."""

    mode: Literal["min", "max"] = "min"
    """Whether the lowest or the highest value is best."""


class Keep(Settings):
    """Which checkpoints stay in the bucket: those that any rule keeps, and always the newest."""

    last: int | None = Field(None, ge=1)
    """Keep this many of the newest."""

    every_steps: int | None = Field(None, ge=1)
    """Keep the first checkpoint at or after each multiple of this many steps."""

    best: Best | None = None
    """Keep the best by a metric."""

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if not (self.last or self.every_steps or self.best):
            raise ValueError("set last, everySteps or best; omit keep to delete nothing")
        return self


class Location(Settings):
    """Another prefix, reached with the run's endpoint and credentials."""

    url: Url
    """s3://bucket/prefix."""


class Checkpoints(Settings):
    """The directory in which the trainer saves checkpoints."""

    path: Directory
    """The directory, as the trainer sees it."""

    layout: Layout = Field(default_factory=Layout)
    """How checkpoints are arranged on disk, and when one is complete."""

    keep: Keep | None = None
    """Which checkpoints stay in the bucket. Without it, nothing is deleted."""

    init_from: Location | None = None
    """Another run whose newest checkpoint is restored while this run has none."""

    publish: Location | None = None
    """Keep a flat copy of the newest checkpoint here, under Coach's lock protocol."""

    shared: bool = False
    """All nodes mount one volume at the path, so node 0 does all the checkpoint work."""

    restore: Literal["all", "own"] = "all"
    """With several nodes: give each all shares, or only node 0's and its own."""

    include: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=64)
    """For followers: globs that select the files to receive. Empty selects all."""
