"""`piton status`."""

from contextlib import suppress
from datetime import UTC, datetime

import click

from piton.errors import NotFoundError
from piton.run import Entry
from piton.run.journal import entry_key
from piton.run.writer import LOCK_KEY
from piton.store import Store
from piton_sidecar.cli import options, output
from piton_sidecar.cli.client import RunClient


@click.command()
@options.url
@options.as_json
def command(url: str, as_json: bool) -> None:
    """Say who holds a run's lock, and how old its last commit is.

    \b
    Example:
      piton status s3://training/gpt
    """
    client = RunClient(url)
    store, entry = client.store, client.newest()
    heard = client.control.retry("store", lambda: _last_heard(store, entry))
    newest, held = entry.newest, entry.state == "held"
    size = sum(each.bytes for each in entry.checkpoints)
    if as_json:
        output.echo_json(
            {
                "url": store.url,
                "state": entry.state,
                "holder": entry.holder.name if held else None,
                "lastHeard": heard.isoformat(),
                "leaseSeconds": entry.holder.lease,
                "nodes": entry.group.nodes if entry.group else 1,
                "checkpoints": len(entry.checkpoints),
                "bytes": size,
                "newest": newest and output.describe(newest, store.url),
            }
        )
        return
    ago = f"{output.age(heard)} ago"
    lock = f"free; {entry.state} {ago} by {entry.holder.name}"
    if held:
        silent = (datetime.now(UTC) - heard).total_seconds() > entry.holder.lease
        lock = f"held by {entry.holder.name}, last heard {ago}{'; it seems dead' * silent}"
    last = f"{newest.name}, {output.age(newest.time)} ago" if newest else "none"
    output.echo(
        f"Run:          {store.url}",
        f"Lock:         {lock}",
        f"Last commit:  {last}",
        f"Checkpoints:  {len(entry.checkpoints)}, {output.size(size)}",
    )


def _last_heard(store: Store, entry: Entry) -> datetime:
    """By the store's clock. It informs a person; no takeover depends on it."""
    times = [store.stat(entry_key(entry.sequence)).modified]
    with suppress(NotFoundError):
        times.append(store.stat(LOCK_KEY).modified)
    return datetime.fromtimestamp(max(times), UTC)
