"""What the frameworks' adapters share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import listener
from .files import say


@contextmanager
def tolerating(what: str) -> Iterator[None]:
    """A fault in the hook must not stop the training."""
    try:
        yield
    except Exception as error:
        say(f"warning: the hook cannot {what}: {error!r}")


def check_version(name: str, version: str, known: range) -> None:
    major = version.partition(".")[0]
    if not (major.isdecimal() and int(major) in known):
        say(f"warning: the hook does not know {name} {version}; check that it saves and resumes")


def before_training(
    owner: type, method: str, argument: str, prepare: Callable[[Any, Any], Any]
) -> None:
    """`prepare(trainer, value)` gives the value of the argument that names the checkpoint."""
    original = getattr(owner, method)
    position = list(inspect.signature(original).parameters).index(argument) - 1

    @functools.wraps(original)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with tolerating("prepare the trainer"):
            if len(args) > position:
                args = (*args[:position], prepare(trainer, args[position]), *args[position + 1 :])
            else:
                kwargs[argument] = prepare(trainer, kwargs.get(argument))
        try:
            return original(trainer, *args, **kwargs)
        finally:
            listener.stop_listening()

    setattr(owner, method, train)
