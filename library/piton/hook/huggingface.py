"""Hugging Face's Trainer, and so TRL and sentence-transformers."""

from __future__ import annotations

import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

from . import listener
from .adapting import before_training, check_version, tolerating
from .files import resume_from, say

_DATE = re.compile(r"20\d\d[-_.]?[01]\d[-_.]?[0-3]\d[\dT:_.\-/]*")


class _Requests:
    """Mixed into a TrainerCallback."""

    owes_a_save = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if own := listener.current():
            with tolerating("listen for requests"):
                own.listen()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # An evaluation with save_strategy="best" can overrule the flag, so it is set until it acts.
        if own := listener.current():
            with tolerating("ask whether to save"):
                self.owes_a_save = self.owes_a_save or own.should_save()
        if self.owes_a_save:
            control.should_save = True

    def on_save(self, *_: Any, **__: Any) -> None:
        self.owes_a_save = False
        if own := listener.current():
            own.after_save()


def adapt(module: Any) -> None:
    check_version("transformers", sys.modules["transformers"].__version__, range(4, 6))
    trainer_class, save = module.Trainer, module.Trainer._save_checkpoint
    callback = type("PitonCallback", (_Requests, module.TrainerCallback), {})
    resumed: list[Path] = []

    def prepare(trainer: Any, named: Any) -> Any:
        trainer.remove_callback(callback)
        trainer.add_callback(callback())
        path = resume_from()
        if named or resumed or path is None or getattr(trainer, "hp_search_backend", None):
            return named
        if problem := _why_not(path, trainer.args.output_dir):
            say(f"warning: not resuming from {path}: {problem}")
            return named
        resumed.append(path)
        say(f"the hook resumes Trainer from {path}")
        return str(path)

    @functools.wraps(save)
    def save_checkpoint(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (own := listener.current()) is None:
            return save(trainer, *args, **kwargs)
        with own.saving(trainer.state.global_step):
            return save(trainer, *args, **kwargs)

    before_training(trainer_class, "train", "resume_from_checkpoint", prepare)
    trainer_class._save_checkpoint = save_checkpoint


def _why_not(path: Path, output_dir: str) -> str | None:
    """A script may have several Trainers, and only the one that saved it may resume from it."""
    if not (path / "trainer_state.json").is_file():
        return "it has no trainer_state.json"
    saved, own = (_DATE.sub("", os.path.realpath(each)) for each in (path.parent, output_dir))
    if saved != own:
        return f"this Trainer saves in {output_dir}; pass resume_from_checkpoint if it is its own"
    return None
