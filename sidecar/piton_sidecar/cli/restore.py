"""`piton restore`."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import click

from piton.config import Checkpoints
from piton.errors import ConfigError, DamagedError
from piton.run import Checkpoint, Entry, newest_whole
from piton.run.restore import select
from piton.run.retention import ranked
from piton_sidecar.checkpoints.ledger import Ledger
from piton_sidecar.checkpoints.observer import Observer
from piton_sidecar.checkpoints.restorer import Restorer
from piton_sidecar.checkpoints.station import Station
from piton_sidecar.cli import options, output, progress
from piton_sidecar.cli.client import RunClient
from piton_sidecar.cli.exits import NoCheckpointError
from piton_sidecar.cli.workspace import refuse_store_inside, scratch_beside


@click.command()
@options.url
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False))
@click.option("--checkpoint", "wanted", metavar="NAME|ID|best", help="Another than the newest.")
@options.metric
@options.mode
@options.as_json
def command(
    url: str,
    directory: str,
    wanted: str | None,
    metric: str | None,
    mode: Literal["min", "max"] | None,
    as_json: bool,
) -> None:
    """Download the newest whole checkpoint.

    The files outside checkpoints come too. Every byte is verified. What DIR already has is not
    downloaded, and what is in the way is moved aside, not deleted.

    \b
    Examples:
      piton restore s3://training/gpt out
      piton restore s3://training/gpt out --checkpoint best --metric eval_loss
    """
    if not directory:  # An unset shell variable, which would mean the current directory.
        raise ConfigError("DIR is empty; give a directory, or . for this one")
    refuse_store_inside(url, directory)
    client = RunClient(url)
    entry = client.newest()
    if not (entry.checkpoints or entry.files):
        raise NoCheckpointError(f"{client.store.url} has no checkpoint yet{client.hint()}")
    if wanted == "best" and not any(each.name == "best" for each in entry.checkpoints):
        wanted = _best(entry, metric, mode).id
    elif wanted:
        select(entry, wanted, client.store.url)
    root = Path(os.path.abspath(directory))
    with scratch_beside(root) as work:
        chosen, damage = _restore(client, root, work, wanted)
    if as_json:
        output.echo_json(chosen and output.describe(chosen, client.store.url))
    else:
        what = f"{chosen.name} ({output.size(chosen.bytes)})" if chosen else "the run's files"
        output.echo(f"restored {what} to {directory}")
    if damage:
        raise DamagedError(f"{len(damage)} of the files outside the checkpoint are damaged")


def _best(entry: Entry, metric: str | None, mode: Literal["min", "max"] | None) -> Checkpoint:
    best = output.criterion(entry.checkpoints, metric, mode)
    if best is None:
        raise ConfigError("say what is best, with --metric and --mode; `piton ls --json` has them")
    return ranked(entry.checkpoints, best)[0]


def _restore(
    client: RunClient, root: Path, work: Path, wanted: str | None
) -> tuple[Checkpoint | None, list[str]]:
    control, transfer = client.control, client.transfer()
    ledger = Ledger(work / "ledger.json", client.store.url)

    def choices(entry: Entry) -> Sequence[Checkpoint]:
        return [select(entry, wanted, client.store.url)] if wanted else entry.checkpoints

    def warn(message: str) -> None:
        control.status.warn("CheckpointDamaged", message)

    observer = Observer(root, Checkpoints(path=str(root)), ledger)
    restorer = Restorer(Station(observer, transfer, work, control.status))
    fetch = partial(restorer.stage, transfer)
    with progress.shown("restoring"):
        chosen = control.retry("store", lambda: newest_whole(client.journal, fetch, warn, choices))
        control.retry("store", lambda: restorer.stage_loose(client.journal))
    restorer.install(ledger, own_run=True)
    return chosen, restorer.damaged_loose
