"""`piton check`: what Piton would do with a directory, with no store and no trainer."""

import logging
import math
import signal
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from piton.config import Layout
from piton.errors import ConfigError
from piton_sidecar.cli import jobfile, options, output
from piton_sidecar.commit.plan import inner_target
from piton_sidecar.disk.tree import scan
from piton_sidecar.formats.inspector import DiskInspector
from piton_sidecar.layouts.saves import Save
from piton_sidecar.layouts.snapshots import Snapshot
from piton_sidecar.layouts.timeline import Timeline
from piton_sidecar.runtime.signals import catch
from piton_sidecar.trace import Recorder

log = logging.getLogger("piton")

_SHOWN = 10


@click.command()
@click.argument(
    "directory", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@options.layout
@click.option(
    "--rules",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A YAML file with what you would put under layout.rules.",
)
@click.option(
    "--record",
    type=click.Path(dir_okay=False, path_type=Path),
    help="First record what is done in DIR to this file, until Ctrl-C. No contents are recorded.",
)
@options.as_json
def command(
    directory: Path, rules: Path | None, record: Path | None, as_json: bool, **flags: Any
) -> None:
    """Say what would be stored of DIR, or why not.

    It names each save, whether a restore would bring it back, and each file that is left out. It
    needs no store.

    \b
    Examples:
      piton check out --marker DONE
      piton check out --record trace.jsonl
    """
    settings = options.layout_settings(flags) or {}
    if rules:
        if flags["marker"] or flags["layout"] not in (None, "auto"):
            raise ConfigError("--layout, --marker and --rules exclude each other; give one")
        settings["rules"] = jobfile.read_rules(rules)
    layout = options.validated(Layout, settings, str(rules or ""))
    if record:
        _record(directory, record)
    timeline = Timeline(layout, DiskInspector(directory), any_files_count=True)
    timeline.observe(scan(directory), 0.0, "unwatched")
    report = _report(timeline, str(directory.absolute()))
    if as_json:
        output.echo_json(report)
    else:
        output.echo(*_lines(report))


def _record(directory: Path, file: Path) -> None:
    if file.resolve().is_relative_to(directory.resolve()):
        raise ConfigError(f"the trace {file} would record itself; put it outside {directory}")
    signals: list[int] = []
    catch((signal.SIGINT, signal.SIGTERM), lambda number, _: signals.append(number))
    with file.open("x") as trace:
        recorder = Recorder(directory, trace)
        log.info("recording %s; let the trainer save a few times, then press Ctrl-C", directory)
        recorder.run(lambda: bool(signals))
    log.info("recorded %d operations in %s", recorder.operations, file)


def _report(timeline: Timeline, root: str) -> dict[str, Any]:
    newest, tree = next(iter(timeline.unstored()), None), timeline.tree
    snapshot, tracker = timeline.snapshot(newest), timeline.tracker
    saves = [save for save in tracker.saves if save.candidate and timeline.is_checkpoint(save)]
    of_saves = {path for save in saves if save.candidate for path in save.candidate.files}
    left_out = dict(_left_out(timeline, snapshot, root))
    side = (snapshot.side.keys() | snapshot.flawed.keys()) - of_saves - left_out.keys()
    return {
        "layout": timeline.layout,
        "resume": newest and newest.name,
        "checkpoints": [_describe(save, snapshot, newest) for save in saves],
        "files": [
            {"path": path, "problem": tracker.directory.contents(path).flaw}
            for path in sorted(side)
            if tree[path].kind != "dir"
        ],
        "leftOut": [{"path": p, "reason": why} for p, why in left_out.items() if p not in of_saves],
        "logs": sorted(path for path in tracker.unstored["log"] if tree[path].kind == "file"),
        "caveat": timeline.caveat,
    }


def _describe(save: Save, snapshot: Snapshot, newest: Save | None) -> dict[str, Any]:
    found = save.complete or save.candidate
    assert found is not None
    roots = (part.label.root for part in save.parts.values())
    verdict = next((snapshot.verdicts[root] for root in roots if root in snapshot.verdicts), None)
    needed = snapshot.candidate is not None and save.name in snapshot.candidate.needs
    return {
        "name": found.name,
        "complete": save.complete is not None,
        "problems": [] if save.complete else [problem.text for problem in save.problems],
        "step": found.step,
        "metrics": {name: each for name, each in found.metrics.items() if math.isfinite(each)},
        "files": len(found.files),
        "bytes": found.size,
        "needs": found.needs,
        "pointers": sorted(found.pointers),
        "restored": save is newest or needed or bool(verdict and verdict.fate != "left out"),
        "reason": f"{newest.title} needs it" if newest and needed else verdict and verdict.reason,
    }


def _left_out(timeline: Timeline, snapshot: Snapshot, root: str) -> Iterator[tuple[str, str]]:
    unstored, generated = timeline.tracker.unstored, snapshot.candidate
    own = generated.files if generated else {}
    for path, stat in sorted(timeline.tree.items()):
        if stat.kind == "dir":
            continue
        if path in unstored["ignored"]:
            yield path, "it matches an ignore glob"
        elif path in unstored["temporary"]:
            yield path, "it has a temporary name; rename it if you need it"
        elif stat.target and not inner_target(path, stat.target, root):
            yield path, "the link leads out of the directory; copy its target in"
        elif path in snapshot.held and path not in snapshot.flawed and path not in own:
            yield path, snapshot.held[path]


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"Layout: {report['layout']}"
    width = max((len(checkpoint["name"]) for checkpoint in report["checkpoints"]), default=0)
    for checkpoint in report["checkpoints"]:
        yield from _checkpoint_lines(checkpoint, width)
    if whole := [file["path"] for file in report["files"] if not file["problem"]]:
        yield f"Stored beside the checkpoints: {_some(whole)}"
    for file in [file for file in report["files"] if file["problem"]][:_SHOWN]:
        yield f"Not stored: {file['path']}: {file['problem']}"
    by_reason = defaultdict(list)
    for file in report["leftOut"]:
        by_reason[file["reason"]].append(file["path"])
    for reason, paths in by_reason.items():
        yield f"Left out: {_some(paths)}: {reason}"
    if report["logs"]:
        yield f"Logs, mirrored and not restored: {_some(report['logs'])}"
    if report["resume"]:
        yield f"A run would resume from: {report['resume']}"
    else:
        yield "There is no complete checkpoint."
    if report["caveat"]:
        yield f"Note: {report['caveat']}."


def _checkpoint_lines(checkpoint: dict[str, Any], width: int) -> Iterator[str]:
    verdict = "complete" if checkpoint["complete"] else "incomplete"
    step = "" if checkpoint["step"] is None else f"step {checkpoint['step']}, "
    files = f"{checkpoint['files']} file{'s' * (checkpoint['files'] != 1)}"
    size = f"{checkpoint['bytes']:,} bytes"
    yield f"  {checkpoint['name']:{width}}  {verdict:10}  {step}{files}, {size}"
    yield from (f"      {problem}" for problem in checkpoint["problems"][:_SHOWN])
    if checkpoint["needs"]:
        yield f"      needs {_some(checkpoint['needs'])}"
    if checkpoint["reason"] and checkpoint["complete"]:
        fate = "kept, and restored too" if checkpoint["restored"] else "left out of a restore"
        yield f"      {fate}: {checkpoint['reason']}"


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
