"""`piton status`."""

from datetime import UTC, datetime

import click

from piton.run.choice import current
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
    heard = datetime.fromtimestamp(
        client.control.retry("store", lambda: client.last_heard(entry)), UTC
    )
    stored = client.control.retry("store", lambda: _stored_bytes(store))
    newest, held = current(entry), entry.state == "held"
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
                "bytes": stored,
                "newest": newest and output.describe(newest, store.url),
            }
        )
        return
    ago = f"{output.age(heard)} ago"
    lock = f"free; {entry.state} {ago} by {entry.holder.name}"
    if held:
        silent = (datetime.now(UTC) - heard).total_seconds() > entry.holder.lease
        lock = f"held by {entry.holder.name}, last heard {ago}{'; it seems dead' * silent}"
    last = f"{newest.title}, {output.age(newest.time)} ago" if newest else "none"
    output.echo(
        f"Run:          {store.url}",
        f"Lock:         {lock}",
        f"Last commit:  {last}",
        f"Checkpoints:  {len(entry.checkpoints)}, {output.size(stored)}",
    )


def _stored_bytes(store: Store) -> int:
    """Of the checkpoints and their side files. An object that several share counts once."""
    return sum(info.size for area in ("checkpoints/", "files/") for info in store.list(area))
