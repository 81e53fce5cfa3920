"""`piton adopt`."""

import os
import tempfile
import time
from pathlib import Path

import click

from piton.config.base import overlap
from piton.config.storage import Storage
from piton.errors import ConfigError
from piton_sidecar.cli import options
from piton_sidecar.cli.push import push
from piton_sidecar.cli.session import Session
from piton_sidecar.disk.tree import scan
from piton_sidecar.inputs import fetch_inputs


@click.command()
@click.argument("source")
@click.argument("url")
@options.layout
@options.marker
@options.unfenced
@options.as_json
def command(
    source: str,
    url: str,
    layout: str | None,
    marker: str | None,
    allow_unfenced: bool | None,
    as_json: bool,
) -> None:
    """Make a run of the complete checkpoints under a prefix that a sync loop filled.

    SOURCE is not changed. Its files pass through TMPDIR, which needs room for them all.

    \b
    Example:
      piton adopt s3://old/gpt s3://training/gpt
    """
    session = Session(url, allow_unfenced=allow_unfenced)
    source = options.validated(Storage, {"url": source}, "SOURCE").url
    if overlap(source, session.storage.url):
        raise ConfigError(f"{source} and {url} are nested; give the run a prefix of its own")
    with tempfile.TemporaryDirectory(prefix="piton-") as temporary:
        directory = Path(temporary, "adopted")
        session.control.persist(
            "source", lambda: fetch_inputs(session.storage, [(source, directory)])
        )
        # The objects' times tell the order of the uploads, not of the trainer's writes.
        now = time.time() - 1
        for path in scan(directory):
            os.utime(directory / path, (now, now))
        push(session, str(directory), options.layout_settings(layout, marker), as_json=as_json)
