"""`piton push`."""

import os
import tempfile
from pathlib import Path
from typing import Any

import click

from piton.config import Checkpoints, Layout, Logs
from piton.errors import DiskError
from piton.run import Checkpoint
from piton_sidecar.checkpoints.committer import Committer
from piton_sidecar.checkpoints.ledger import Ledger
from piton_sidecar.checkpoints.loose import unstored
from piton_sidecar.checkpoints.observer import Observer
from piton_sidecar.checkpoints.recognition import recognise
from piton_sidecar.checkpoints.station import Station
from piton_sidecar.cli import options, output, progress
from piton_sidecar.cli.client import RunClient
from piton_sidecar.cli.exits import NoCheckpointError
from piton_sidecar.cli.workspace import refuse_store_inside
from piton_sidecar.mirror import Mirror
from piton_sidecar.runtime.control import StoppedError

flags = options.together(options.layout, options.marker, options.unfenced, options.as_json)


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False))
@options.url
@flags
def command(directory: str, url: str, **flags: Any) -> None:
    """Commit the complete checkpoints in a directory, once.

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
        self,
        url: str,
        *,
        layout: str | None,
        marker: str | None,
        allow_unfenced: bool | None,
        as_json: bool,
    ) -> None:
        self._layout = options.validated(Layout, options.layout_settings(layout, marker) or {})
        self._as_json = as_json
        self.client = RunClient(url, allow_unfenced=allow_unfenced)

    def run(self, root: Path, source: str) -> None:
        """`source` is what the user calls the files in `root`."""
        url = self.client.store.url
        settings = options.validated(Checkpoints, {"path": str(root), "layout": self._layout})
        with tempfile.TemporaryDirectory(prefix="piton-") as work:
            observer = Observer(root, settings, Ledger(Path(work, "ledger.json"), url))
            observer.trainer = lambda: "unwatched"
            units = observer.look().survey.units
            if all(unit.problems for unit in units):
                why = f" ({units[-1].name}: {units[-1].problems[0]})" if units else ""
                raise NoCheckpointError(
                    f"{source} has no complete checkpoint{why}; see `piton check`"
                )
            added = _commit(self.client, observer, Path(work))
        if self._as_json:
            output.echo_json([output.describe(each, url) for each in added])
        elif added:
            click.echo(f"added {len(added)} checkpoint{'s' * (len(added) > 1)} to {url}", err=True)
        else:
            click.echo(f"{url} already has these checkpoints", err=True)


def _commit(client: RunClient, observer: Observer, work: Path) -> list[Checkpoint]:
    control, transfer, total = client.control, client.transfer(), 0
    what = click.get_current_context().command.name or "push"
    with client.locked(what) as writer, progress.shown("storing", total=lambda: total):
        before = writer.entry.ids()
        control.retry("store", lambda: recognise(observer, transfer, writer.entry))
        committer = Committer(control, Station(observer, transfer, work, control.status), writer)
        view = observer.look()
        total = sum(save.size for save in view.saves if not save.unit.problems)
        total += sum(entry.size for entry in unstored(observer, view).values())
        try:
            committer.drain(backfill=True)
        except StoppedError:
            committer.uploader.drop_draft()
            committer.collect_garbage()
            raise
        view = observer.look()
        logs = {path: view.tree[path] for path in view.survey.logs}
        mirror = Mirror(
            client.store,
            Logs(path=str(observer.root)),
            observer.root,
            prefix="logs",
            node="node-0",
            origin=f"{writer.entry.generation}-checkpoints",
            work_dir=work / "logs",
        )
        control.retry("logs", lambda: mirror.sync(logs, final=True))
        for save in view.saves:
            message = f"{save.name} is not stored: {save.unit.problems[0]}"
            control.status.problem(save.name, "CheckpointIncomplete", message)
        for path in unstored(observer, view):
            message = f"{path} is not stored: it {observer.evidence.flaw(path)}"
            control.status.problem(path, "FileIncomplete", message)
        if committer.progress.unreadable:
            raise DiskError(committer.progress.unreadable)
        if view.saves and len(view.saves) == len(view.survey.units):
            raise NoCheckpointError(f"{view.saves[-1].name} is unlike the run's whole checkpoints")
        return [each for each in writer.entry.checkpoints if each.id not in before]
