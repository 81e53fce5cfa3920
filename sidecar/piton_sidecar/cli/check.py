"""`piton check`: the verdicts on a directory, with no store and no trainer."""

from pathlib import Path
from typing import Any

import click

from piton.config import Layout
from piton.errors import ConfigError
from piton_sidecar.cli import jobfile, options, output
from piton_sidecar.disk.tree import scan
from piton_sidecar.layouts import Context, DiskEvidence, survey

_SHOWN = 10


@click.command()
@click.argument(
    "directory", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@options.layout
@options.marker
@click.option(
    "--rules",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A YAML file with what you would put under layout.rules.",
)
@options.as_json
def command(
    directory: Path, layout: str | None, marker: str | None, rules: Path | None, as_json: bool
) -> None:
    """Say which checkpoints in DIR are complete, or why not.

    It needs no store.

    \b
    Example:
      piton check out --marker DONE
    """
    settings = options.layout_settings(layout, marker) or {}
    if rules:
        if marker or layout not in (None, "auto"):
            raise ConfigError("--layout, --marker and --rules exclude each other; give one")
        settings = {"rules": jobfile.read_rules(rules)}
    verdicts = _judge(directory, options.validated(Layout, settings, str(rules or "--marker")))
    if as_json:
        output.echo_json(verdicts)
    else:
        output.echo(*_lines(verdicts))


def _judge(directory: Path, layout: Layout) -> dict[str, Any]:
    evidence = DiskEvidence(directory)
    evidence.update(scan(directory), trainer_running=False)
    found, tree = survey(evidence, layout, Context("unwatched")), evidence.tree
    complete = [unit.name for unit in found.units if not unit.problems]
    return {
        "layout": found.layout,
        "resume": complete[-1] if complete else None,
        "checkpoints": [
            {
                "name": unit.name,
                "complete": not unit.problems,
                "problems": unit.problems,
                "step": unit.step,
                "metrics": unit.metrics,
                "files": sum(tree[path].kind != "dir" for path in unit.paths),
                "bytes": sum(tree[path].size for path in unit.paths),
                "needs": unit.needs,
                "pointers": sorted(unit.pointers),
            }
            for unit in found.units
        ],
        "files": [
            {"path": path, "problem": evidence.flaw(path)}
            for path in sorted(found.loose)
            if tree[path].kind != "dir"
        ],
        "logs": sorted(found.logs),
        "caveat": found.caveat,
    }


def _lines(verdicts: dict[str, Any]) -> list[str]:
    lines = [f"Layout: {verdicts['layout']}"]
    width = max((len(checkpoint["name"]) for checkpoint in verdicts["checkpoints"]), default=0)
    for checkpoint in verdicts["checkpoints"]:
        verdict = "complete" if checkpoint["complete"] else "incomplete"
        step = "" if checkpoint["step"] is None else f"step {checkpoint['step']}, "
        files = f"{checkpoint['files']} file{'s' * (checkpoint['files'] != 1)}"
        size = f"{checkpoint['bytes']:,} bytes"
        lines.append(f"  {checkpoint['name']:{width}}  {verdict:10}  {step}{files}, {size}")
        lines += [f"      {problem}" for problem in checkpoint["problems"][:_SHOWN]]
        if checkpoint["needs"]:
            lines.append(f"      needs {_some(checkpoint['needs'])}")
    if whole := [file["path"] for file in verdicts["files"] if not file["problem"]]:
        lines.append(f"Stored beside the checkpoints: {_some(whole)}")
    flawed = [file for file in verdicts["files"] if file["problem"]]
    lines += [f"Not stored: {file['path']}: {file['problem']}" for file in flawed[:_SHOWN]]
    if verdicts["logs"]:
        lines.append(f"Logs, mirrored and not restored: {_some(verdicts['logs'])}")
    if verdicts["resume"]:
        lines.append(f"A run would resume from: {verdicts['resume']}")
    else:
        lines.append("There is no complete checkpoint.")
    if verdicts["caveat"]:
        lines.append(f"Note: {verdicts['caveat']}.")
    return lines


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
