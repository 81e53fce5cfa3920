"""A place in the middle of an epoch, which Lightning's own checkpoint lacks.

Lightning would resume with the epoch's first batches and with other random numbers.
"""

from __future__ import annotations

import functools
import importlib
import random
import sys
from typing import Any

from .adapting import tolerating


def watch_epochs(package: str) -> None:
    """Keep the random state from which each pass over the data draws its order."""
    fetcher_class = importlib.import_module(f"{package}.loops.fetchers")._DataFetcher
    begin = fetcher_class.__iter__

    @functools.wraps(begin)
    def __iter__(fetcher: Any) -> Any:
        with tolerating("note the order of the data"):
            fetcher._piton_random_state = _random_state()
        return begin(fetcher)

    fetcher_class.__iter__ = __iter__


def gather(trainer: Any) -> list[Any]:
    """Every rank's position. All ranks call it, even one that cannot tell its own."""
    own = None
    with tolerating("note the place in the epoch"):
        own = {"epoch": trainer.fit_loop._data_fetcher._piton_random_state, "now": _random_state()}
    positions, distributed = [own] * trainer.world_size, sys.modules["torch"].distributed
    if trainer.world_size > 1 and distributed.is_initialized():
        distributed.all_gather_object(positions, own)
    return positions


def restore(trainer: Any, positions: Any, package: str) -> None:
    if len(positions) != trainer.world_size or not all(positions):
        return
    own, loop = positions[trainer.global_rank], trainer.fit_loop
    fetcher, loaders = loop._data_fetcher, loop._combined_loader.flattened
    done = loop.epoch_loop.batch_progress.current.ready
    resumes_itself = any(hasattr(each, "load_state_dict") for each in loaders)
    if done < trainer.num_training_batches and not resumes_itself:
        set_epoch = importlib.import_module(f"{package}.loops.fit_loop")._set_sampler_epoch
        for loader in loaders:
            set_epoch(loader, loop.epoch_progress.current.processed)
        _set_random_state(own["epoch"])
        iter(fetcher)
        for _ in range(done):
            next(fetcher)
        fetcher.fetched -= done  # The loop adds them itself.
    _set_random_state(own["now"])


def _random_state() -> dict[str, Any]:
    """In plain lists, so that the checkpoint still loads with `weights_only`."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    state = {"python": random.getstate(), "torch": torch.get_rng_state().tolist()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state().tolist()
    if numpy:
        name, keys, *rest = numpy.random.get_state()
        state["numpy"] = (name, keys.tolist(), *rest)
    return state


def _set_random_state(state: dict[str, Any]) -> None:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    random.setstate(state["python"])
    torch.set_rng_state(torch.tensor(state["torch"], dtype=torch.uint8))
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.tensor(state["cuda"], dtype=torch.uint8))
    if numpy and "numpy" in state:
        numpy.random.set_state(state["numpy"])
