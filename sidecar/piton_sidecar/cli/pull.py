"""`piton pull`."""

import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from piton.errors import ConfigError, DamagedError
from piton.run.names import stays_inside
from piton.run.streams import Stream, list_streams, read_stream
from piton.store import Store
from piton.store.cancel import current_scope
from piton.transfer.meter import meter
from piton_sidecar.cli import options, output, progress
from piton_sidecar.cli.client import RunClient
from piton_sidecar.cli.workspace import refuse_store_inside

WORKERS = 16


@click.command()
@options.url
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--only", type=click.Choice(["samples", "logs"]), help="Leave the other kind out.")
@options.as_json
def command(url: str, directory: Path, only: str | None, as_json: bool) -> None:
    """Download a run's samples and logs.

    The pieces of each growing file are joined. A file that is in DIR already, at its full size,
    is not fetched again.

    \b
    Example:
      piton pull s3://training/gpt results --only samples
    """
    client, kinds = RunClient(url), [only] if only else ["samples", "logs"]
    store, retry = client.store, client.control.retry
    for kind in kinds:
        refuse_store_inside(store.url, str(directory / kind))
    streams = retry("store", lambda: [s for kind in kinds for s in list_streams(store, kind)])
    if not streams:
        raise ConfigError(f"{store.url} has no {' or '.join(kinds)}; check the URL")
    missing = [stream for stream in streams if not _is_present(directory, stream)]
    size = sum(stream.size for stream in missing)

    def fetch(stream: Stream) -> None:
        retry("store", lambda: _fetch(store, stream, directory / stream.key, advance))

    with (
        progress.shown("fetching"),
        meter.expecting(size) as advance,
        ThreadPoolExecutor(WORKERS) as pool,
    ):
        list(pool.map(fetch, missing))
    if as_json:
        output.echo_json({"files": len(streams), "fetched": len(missing), "bytes": size})
    else:
        output.echo(f"fetched {len(missing):,} of {len(streams):,} files")


def _is_present(directory: Path, stream: Stream) -> bool:
    path = directory / stream.key
    if not (stays_inside(stream.key) and path.parent.resolve().is_relative_to(directory.resolve())):
        raise DamagedError(f"the key {stream.key!r} would lead out of {directory}; remove it")
    return path.is_file() and path.stat().st_size == stream.size


def _fetch(store: Store, stream: Stream, path: Path, advance: Callable[[int], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".piton-tmp-{secrets.token_hex(8)}")
    try:
        with staged.open("xb") as file:
            for chunk in read_stream(store, stream):
                current_scope().check()
                advance(file.write(chunk))
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
