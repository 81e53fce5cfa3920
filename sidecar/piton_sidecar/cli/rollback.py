"""`piton rollback`."""

import click

from piton.run.restore import select
from piton_sidecar.cli import options, report
from piton_sidecar.cli.session import Session


@click.command()
@options.url
@click.argument("wanted", metavar="NAME|ID")
@options.unfenced
@options.as_json
def command(url: str, wanted: str, allow_unfenced: bool | None, as_json: bool) -> None:
    """Make an earlier checkpoint the one that the run resumes from.

    Nothing is deleted, so another rollback undoes it. It takes the lock: stop the job first.

    \b
    Example:
      piton rollback s3://training/gpt checkpoint-4000
    """
    session = Session(url, allow_unfenced=allow_unfenced)
    select(session.newest(), wanted, session.store.url)
    with session.locked("rollback") as writer:
        target = select(writer.entry, wanted, session.store.url)
        session.control.persist("store", lambda: writer.roll_back(target))
    if as_json:
        report.echo_json(report.describe(target, session.store.url))
    else:
        report.echo(f"the run now resumes from {target.name} ({target.id})")
