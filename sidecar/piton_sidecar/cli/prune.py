"""`piton prune`."""

from typing import Any

import click

from piton.config import Keep
from piton.errors import ConfigError
from piton.run import Catalog, Entry, garbage
from piton.run.names import id_in
from piton.run.retention import blind_spot, retained
from piton_sidecar.cli import options, output
from piton_sidecar.cli.client import RunClient


@click.command()
@options.url
@options.keep
@click.option("--dry-run", is_flag=True, help="Say what would be deleted.")
@options.unfenced
@options.as_json
def command(
    url: str, dry_run: bool, allow_unfenced: bool | None, as_json: bool, **flags: Any
) -> None:
    """Delete old checkpoints, and what killed writers left behind.

    A checkpoint stays if any --keep flag keeps it, or if none is given. The newest always stays.
    It takes the lock.

    \b
    Example:
      piton prune s3://training/gpt --keep-last 3 --dry-run
    """
    rules = options.keep_settings(**flags)
    keep = options.validated(Keep, rules) if rules else None
    client = RunClient(url, allow_unfenced=allow_unfenced)
    entry, retry = client.newest(), client.control.retry
    if fault := blind_spot(entry.checkpoints, keep):
        raise ConfigError(fault)
    if dry_run:
        # A holder's own ids may be uploads in progress.
        epoch = entry.epoch + (entry.state != "held")
        catalog = Catalog(client.store)
        keys = retry("store", lambda: garbage.orphans(catalog, entry, below_epoch=epoch))
    else:
        with client.locked("prune") as writer:
            entry = writer.entry
            keys = retry("store", writer.delete_orphans)
            retry("store", lambda: writer.commit(entry.checkpoints, keep=keep))
            retry("store", writer.collect_garbage)
    orphans = sorted(set(map(id_in, keys)))
    _report(entry, keep, orphans, client.store.url, dry_run=dry_run, as_json=as_json)


def _report(
    entry: Entry, keep: Keep | None, orphans: list[str], url: str, *, dry_run: bool, as_json: bool
) -> None:
    kept = {each.id for each in retained(entry.checkpoints, keep)}
    dropped = [each for each in entry.checkpoints if each.id not in kept]
    if as_json:
        described = [output.describe(each, url) for each in dropped]
        output.echo_json({"dryRun": dry_run, "checkpoints": described, "orphans": orphans})
        return
    verb = "would delete" if dry_run else "deleted"
    lines = [f"{verb} {each.title} ({output.size(each.bytes)})" for each in dropped]
    lines += [f"{verb} the unfinished upload {each}" for each in orphans]
    output.echo(*lines or ["nothing to delete"])
