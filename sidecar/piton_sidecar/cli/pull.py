"""`piton pull`."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click

from piton.errors import ConfigError, DamagedError
from piton.run.names import stays_inside
from piton.store import Store, open_store
from piton.streams import Stream, list_streams, read_stream
from piton_sidecar.cli import options
from piton_sidecar.cli.options import storage_at
from piton_sidecar.cli.workspace import refuse_store_inside

WORKERS = 16


@click.command()
@options.url
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--only", type=click.Choice(["samples", "logs"]), help="Leave the other kind out.")
def command(url: str, directory: Path, only: str | None) -> None:
    """Download a run's samples and logs.

    The pieces of each growing file are joined. A file that is in DIR already, at its full size,
    is not fetched again.

    \b
    Example:
      piton pull s3://training/gpt results --only samples
    """
    store, kinds = open_store(storage_at(url)), [only] if only else ["samples", "logs"]
    for kind in kinds:
        refuse_store_inside(store.url, str(directory / kind))
    streams = [stream for kind in kinds for stream in list_streams(store, kind)]
    if not streams:
        raise ConfigError(f"{store.url} has no {' or '.join(kinds)}; check the URL")
    with ThreadPoolExecutor(WORKERS) as pool:
        fetched = sum(pool.map(partial(_pull, store, directory), streams))
    click.echo(f"fetched {fetched:,} of {len(streams):,} files")


def _pull(store: Store, directory: Path, stream: Stream) -> bool:
    path = directory / stream.key
    if not (stays_inside(stream.key) and path.parent.resolve().is_relative_to(directory.resolve())):
        raise DamagedError(f"the key {stream.key!r} would lead out of {directory}; remove it")
    if path.is_file() and path.stat().st_size == stream.size:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".piton-tmp-{secrets.token_hex(8)}")
    try:
        with staged.open("xb") as file:
            file.writelines(read_stream(store, stream))
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
    return True
