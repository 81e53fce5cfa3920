"""`piton push`."""

import os
import tempfile
from pathlib import Path
from typing import Any

import click

from piton.config import Checkpoints, Layout
from piton.run import Checkpoint, Writer
from piton_sidecar.cli import options, output, progress
from piton_sidecar.cli.client import RunClient
from piton_sidecar.cli.exits import NoCheckpointError
from piton_sidecar.cli.workspace import refuse_store_inside, warn_of_a_new_parent
from piton_sidecar.commit.committer import Committer
from piton_sidecar.commit.directory import WatchedDirectory
from piton_sidecar.commit.recognition import recognise
from piton_sidecar.commit.volume import VolumeState
from piton_sidecar.group.coordinator import Coordinator
from piton_sidecar.layouts.timeline import Timeline
from piton_sidecar.runtime.control import StoppedError
from piton_sidecar.runtime.mirrors import mirror_of_logs_among_checkpoints

flags = options.together(options.layout, options.unfenced, options.as_json)


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False))
@options.url
@flags
def command(directory: str, url: str, **flags: Any) -> None:
    """Commit the complete saves in a directory, once.

    Those that the run already has are not sent again.

    \b
    Example:
      piton push out s3://training/gpt
    """
    refuse_store_inside(url, directory)
    Push(url, **flags).run(Path(os.path.abspath(directory)), directory)


class Push:
    """Made from `flags`, so that a wrong one is refused before any work."""

    def __init__(
        self, url: str, *, allow_unfenced: bool | None, as_json: bool, **flags: Any
    ) -> None:
        self._layout = options.validated(Layout, options.layout_settings(flags) or {})
        self._as_json = as_json
        self.client = RunClient(url, allow_unfenced=allow_unfenced)

    def run(self, root: Path, source: str) -> None:
        """`source` is what the user calls the files in `root`."""
        url = self.client.store.url
        settings = options.validated(Checkpoints, {"path": str(root), "layout": self._layout})
        with tempfile.TemporaryDirectory(prefix="piton-") as work:
            directory = WatchedDirectory(root, Path(work), settings)
            directory.trainer = lambda: "unwatched"
            directory.restart(any_files=True)
            if not (timeline := directory.look()).unstored():
                why = "".join(
                    f" ({each.title}: {each.why})" for each in timeline.unconfirmed()[-1:]
                )
                raise NoCheckpointError(f"{source} has no complete save{why}; see `piton check`")
            warn_of_a_new_parent(url)
            with self.client.locked(click.get_current_context().command.name or "push") as writer:
                added = _commit(self.client, directory, writer)
        if self._as_json:
            output.echo_json([output.describe(each, url) for each in added])
        elif added:
            click.echo(f"added {len(added)} checkpoint{'s' * (len(added) > 1)} to {url}", err=True)
        else:
            click.echo(f"{url} already has these checkpoints", err=True)


def _commit(client: RunClient, directory: WatchedDirectory, writer: Writer) -> list[Checkpoint]:
    control, transfer, total = client.control, client.transfer(), 0
    before = {each.id for each in writer.entry.checkpoints}
    volume = VolumeState(directory.work_dir, client.store.url)
    with progress.shown("storing", total=lambda: total):
        control.retry("store", lambda: recognise(directory, writer, volume, by_content=transfer))
        alone = Coordinator(control, writer, nodes=1)
        committer = Committer(control, directory, transfer, writer, volume, alone)
        tree = directory.look().tree
        total = sum(stat.size for path, stat in tree.items() if not directory.index.has(path, stat))
        try:
            committer.drain(backfill=True)
        except StoppedError:
            committer.close()
            raise
        mirror = mirror_of_logs_among_checkpoints(client.store, directory, writer.entry.generation)
        control.retry("logs", lambda: mirror.sync(directory.logs(), final=True))
    _report_what_is_left(client, directory.timeline)
    committer.close()
    saves = directory.timeline.tracker.saves
    if not any(save.stored and save.is_on(directory.timeline.tracker.directory) for save in saves):
        raise NoCheckpointError(
            f"{saves[-1].title} is not stored, because it lacks files that the run's checkpoints "
            "have; push it to a new URL if it is complete"
        )
    return [each for each in writer.entry.checkpoints if each.id not in before]


def _report_what_is_left(client: RunClient, timeline: Timeline) -> None:
    status = client.control.status
    for save in timeline.tracker.saves:
        if not save.complete:
            message = f"{save.title} is not stored: {save.why}"
            status.problem(save.name, "CheckpointIncomplete", message)
    for path, why in timeline.snapshot(timeline.head).flawed.items():
        status.problem(path, "FileIncomplete", f"{path} is not stored: {why}")
