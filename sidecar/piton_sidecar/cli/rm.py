"""`piton rm`."""

import os
import sys
from contextlib import suppress

import click

from piton.errors import ConfigError
from piton.run import removal
from piton.store import DirectoryStore
from piton_sidecar.cli import options, output
from piton_sidecar.cli.client import RunClient
from piton_sidecar.foreign import is_ours


@click.command()
@options.url
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@options.unfenced
def command(url: str, yes: bool, allow_unfenced: bool | None) -> None:
    """Delete one run, with its checkpoints, samples and logs.

    It takes the lock: stop the job first. Files that Piton did not store are left. If it is
    interrupted, the run is either whole or empty, and the same command finishes the work.

    \b
    Example:
      piton rm s3://training/gpt
    """
    client = RunClient(url, allow_unfenced=allow_unfenced)
    store, entry, retry = client.store, client.newest(), client.control.retry
    if not yes:
        count = len(entry.checkpoints)
        what = f"{store.url} and its {count} checkpoint{'s' * (count != 1)}"
        if not sys.stdin.isatty():
            raise ConfigError(f"this would delete {what}; pass --yes to confirm")
        click.confirm(f"Delete {what}?", abort=True, err=True)
    lease = client.take_lock("rm")
    try:
        size, foreign = retry("store", lambda: removal.empty(lease.writer, is_ours))
    except BaseException:
        lease.abandon()
        raise
    lease.stop_beating()
    retry("store", lambda: removal.remove_journal(lease.writer))
    if isinstance(store, DirectoryStore):
        with suppress(OSError):  # It stays if it holds other files.
            os.rmdir(store.url)
    output.echo(f"deleted {store.url} ({output.size(size)})")
    if foreign:
        output.note(f"left what is no part of the run, such as {store.url}/{foreign}")
