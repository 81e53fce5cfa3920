"""Lightning, under either of its two package names."""

from __future__ import annotations

import functools
import importlib
import os
from pathlib import Path
from typing import Any

from . import lightning_position as position
from . import listener
from .adapting import before_training, check_version, tolerating
from .files import CHECKPOINT_VARIABLE, resume_from, say

FIT_FILE = "piton-fit.txt"
"""Which call of `fit` made the last save, in a script that calls it more than once."""
_POSITION_KEY = "piton"


class _Requests:
    """Mixed into a Callback."""

    def __init__(self, package: str, fit_number: int) -> None:
        self._package, self.fit_number = package, fit_number
        self._step = 0
        self._postponed = False
        self._last_path: str | None = None
        self._position: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        """The strategy ddp_spawn pickles the trainer."""
        return _make_callback, (self._package, self.fit_number)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._position = checkpoint.get(_POSITION_KEY)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._position:
            checkpoint[_POSITION_KEY] = self._position

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._step, saved, self._position = trainer.global_step, self._position, None
        if saved:
            with tolerating("go back to the checkpoint's place in the epoch"):
                position.restore(trainer, saved, self._package)
        if own := listener.current():
            with tolerating("listen for requests"):
                own.listen()

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        own, step = listener.current(), trainer.global_step
        if own is None or step == self._step:  # Gradients are being accumulated.
            return
        self._step = step
        if not (self._postponed or own.should_save()):
            return
        # From a save at an epoch's last batch, Lightning resumes without that epoch's validation.
        self._postponed = trainer.is_last_batch and not self._postponed
        if not self._postponed:
            with tolerating("save"):
                self._save(trainer)
            own.after_save()

    def _save(self, trainer: Any) -> None:
        root = os.path.realpath(os.environ[CHECKPOINT_VARIABLE])
        folder = getattr(trainer.checkpoint_callback, "dirpath", None)
        if not (folder and Path(os.path.realpath(folder)).is_relative_to(root)):
            folder = root
        path = os.path.join(folder, f"requested-step={trainer.global_step}.ckpt")
        self._position = position.gather(trainer)
        try:
            trainer.save_checkpoint(path)
        except Exception:
            trainer.strategy.barrier()  # The other ranks wait in the one that ends the save.
            raise
        finally:
            self._position = None
        if self._last_path:
            trainer.strategy.remove_checkpoint(self._last_path)
        self._last_path = path


@functools.cache
def _callback_class(package: str) -> type:
    return type("PitonCallback", (_Requests, importlib.import_module(package).Callback), {})


def _make_callback(package: str, fit_number: int) -> Any:
    return _callback_class(package)(package, fit_number)


def adapt(module: Any) -> None:
    check_version(module.__name__, module.__version__, range(2, 3))
    save, fits = module.Trainer.save_checkpoint, list[int]()

    def prepare(trainer: Any, named: Any) -> Any:
        if any(getattr(each, "_early_exit", False) for each in trainer.callbacks):
            return named  # The Tuner is searching for a learning rate or a batch size.
        fits.append(len(fits))
        others = [each for each in trainer.callbacks if not isinstance(each, _Requests)]
        trainer.callbacks = [*others, _make_callback(module.__name__, fits[-1])]
        if named or getattr(trainer, "ckpt_path", None) or fits[-1] != _saved_fit_number():
            return named
        return _restored_file()

    @functools.wraps(save)
    def save_checkpoint(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (own := listener.current()) is None:
            return save(trainer, *args, **kwargs)
        writer = type(getattr(trainer.strategy, "checkpoint_io", None)).__name__
        with own.saving(trainer.global_step, exact="Async" not in writer):
            with tolerating(f"write {FIT_FILE}"):
                _note_fit_number(trainer)
            return save(trainer, *args, **kwargs)

    before_training(module.Trainer, "fit", "ckpt_path", prepare)
    module.Trainer.save_checkpoint = save_checkpoint
    position.watch_epochs(module.__name__)


def _restored_file() -> str | None:
    if (path := resume_from()) is None:
        return None
    found = [path] if path.is_file() or path.suffix == ".ckpt" else list(path.rglob("*.ckpt"))
    if not found:
        say(f"warning: not resuming from {path}: it has no .ckpt file")
        return None
    newest = max(found, key=lambda each: each.stat().st_mtime_ns)
    say(f"the hook resumes Lightning from {newest}")
    return str(newest)


@functools.cache
def _saved_fit_number() -> int:
    """As it was restored. An earlier `fit` of this process may overwrite the file."""
    file = Path(os.environ[CHECKPOINT_VARIABLE], FIT_FILE)
    return int(file.read_text()) if file.exists() else 0


def _note_fit_number(trainer: Any) -> None:
    file = Path(os.environ[CHECKPOINT_VARIABLE], FIT_FILE)
    numbers = [each.fit_number for each in trainer.callbacks if isinstance(each, _Requests)]
    known = file.read_text() if trainer.is_global_zero and file.exists() else "0"
    if numbers and trainer.is_global_zero and known != str(numbers[0]):
        file.write_text(str(numbers[0]))
