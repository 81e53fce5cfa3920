"""`piton adopt`."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from piton.config.base import overlap
from piton.config.storage import Storage
from piton.errors import ConfigError
from piton.store import open_store
from piton_sidecar.cli import options, progress, push
from piton_sidecar.disk.tree import scan
from piton_sidecar.inputs import fetch_inputs


@click.command()
@click.argument("source", shell_complete=options.directories)
@options.url
@push.flags
def command(source: str, url: str, **flags: Any) -> None:
    """Make a run of a prefix that a sync loop filled.

    Only complete checkpoints are committed. SOURCE is not changed. Its files pass through TMPDIR,
    which needs room for them all.

    \b
    Example:
      piton adopt s3://old/gpt s3://training/gpt
    """
    pushing = push.Push(url, **flags)
    session = pushing.session
    source = options.validated(Storage, {"url": source}, "SOURCE").url
    if overlap(source, session.storage.url):
        raise ConfigError(f"{source} and {url} are nested; give the run a prefix of its own")
    persist = session.control.persist
    old = open_store(session.storage.model_copy(update={"url": source}))
    total = (
        0
        if os.path.isfile(old.url)
        else persist("source", lambda: sum(info.size for info in old.list()))
    )
    with tempfile.TemporaryDirectory(prefix="piton-") as temporary:
        directory = Path(temporary, "adopted")
        with progress.shown("fetching", total=lambda: total):
            persist("source", lambda: fetch_inputs(session.storage, [(source, directory)]))
        # The objects' times tell the order of the uploads, not of the trainer's writes.
        now = time.time() - 1
        for path in scan(directory):
            os.utime(directory / path, (now, now))
        pushing.run(directory, source)
