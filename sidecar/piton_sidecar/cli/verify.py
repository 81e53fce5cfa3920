"""`piton verify`."""

from functools import partial

import click

from piton.errors import DamagedError, NotFoundError
from piton.run import Checkpoint, LooseFiles, load_files
from piton.run.restore import verify_files
from piton.transfer import Transfer
from piton_sidecar.cli import options, output, progress
from piton_sidecar.cli.client import RunClient


@click.command()
@options.url
@options.as_json
def command(url: str, as_json: bool) -> None:
    """Read every stored checkpoint and compare it with its digests.

    It writes nothing, and is safe beside a running job.

    \b
    Example:
      piton verify s3://training/gpt
    """
    client = RunClient(url)
    entry = client.newest()
    total, results = sum(each.bytes for each in entry.checkpoints), []
    owners: list[Checkpoint | LooseFiles] = [*entry.checkpoints, *filter(None, [entry.files])]
    transfer = client.transfer()
    with progress.shown("verifying", total=lambda: total):
        for owner in owners:
            damage = client.control.retry("store", partial(_damage, transfer, owner))
            state = "damaged" if damage else "whole"
            if damage and not _ids(owner) <= client.newest().ids():
                state, damage = "pruned", None
            name = owner.name if isinstance(owner, Checkpoint) else "files outside checkpoints"
            owner_id = owner.id if isinstance(owner, Checkpoint) else None
            results.append({"id": owner_id, "name": name, "state": state, "damage": damage})
    if as_json:
        output.echo_json(results)
    else:
        for each in results:
            output.echo(f"{each['state']:8} {each['name']}  {each['damage'] or ''}".rstrip())
    if damaged := sum(each["state"] == "damaged" for each in results):
        raise DamagedError(f"{damaged} of {len(results)} are damaged; a restore passes over them")


def _ids(owner: Checkpoint | LooseFiles) -> set[str]:
    return {owner.id} if isinstance(owner, Checkpoint) else set(owner.ids)


def _damage(transfer: Transfer, owner: Checkpoint | LooseFiles) -> str | None:
    try:
        verify_files(transfer, load_files(transfer.store, owner))
    except (NotFoundError, DamagedError) as error:
        return str(error)
    return None
