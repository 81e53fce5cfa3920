"""`piton check`: the verdicts on a directory, with no store and no trainer."""

import json
from pathlib import Path
from typing import Any, get_args

import click
import yaml
from pydantic import ValidationError

from piton.config import Layout, explain
from piton.config.layout import Preset
from piton.errors import ConfigError
from piton_sidecar.cli import options
from piton_sidecar.disk.tree import scan
from piton_sidecar.layouts import Context, DiskEvidence, survey
from piton_sidecar.logs import inert

_MAX_RULES_BYTES = 1 << 20
_SHOWN = 10


@click.command("check")
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--layout", type=click.Choice(get_args(Preset)), default="auto", help="A preset.")
@options.marker
@click.option(
    "--rules",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A YAML file with what you would put under layout.rules.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the verdicts as JSON.")
def command(
    directory: Path, layout: str, marker: str | None, rules: Path | None, as_json: bool
) -> None:
    """Say which checkpoints in DIRECTORY are complete, and why the others are not.

    \b
    Example:
      piton check out --marker DONE
    """
    report = _report(directory, _layout(layout, marker, rules))
    lines = [json.dumps(report, indent=2)] if as_json else map(inert, _lines(report))
    click.echo("\n".join(lines))


def _layout(preset: str, marker: str | None, rules: Path | None) -> Layout:
    if (preset != "auto") + bool(marker) + bool(rules) > 1:
        raise ConfigError("--layout, --marker and --rules exclude each other; give one")
    try:
        if rules and rules.stat().st_size > _MAX_RULES_BYTES:
            raise ConfigError(f"{rules} is larger than 1 MiB; is it the right file?")
        written = (yaml.safe_load(rules.read_bytes()) or {}) if rules else None
        written = {"marker": marker} if marker else written
        return Layout.model_validate({"preset": preset, "rules": written})
    except ValidationError as error:
        raise ConfigError(f"{rules or '--marker'}: {explain(error)}") from error
    except (yaml.YAMLError, RecursionError, OSError) as error:
        raise ConfigError(f"cannot read {rules} as YAML: {error}") from error


def _report(directory: Path, layout: Layout) -> dict[str, Any]:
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


def _lines(report: dict[str, Any]) -> list[str]:
    lines = [f"Layout: {report['layout']}"]
    width = max((len(checkpoint["name"]) for checkpoint in report["checkpoints"]), default=0)
    for checkpoint in report["checkpoints"]:
        verdict = "complete" if checkpoint["complete"] else "incomplete"
        step = "" if checkpoint["step"] is None else f"step {checkpoint['step']}, "
        files = f"{checkpoint['files']} file{'s' * (checkpoint['files'] != 1)}"
        size = f"{checkpoint['bytes']:,} bytes"
        lines.append(f"  {checkpoint['name']:{width}}  {verdict:10}  {step}{files}, {size}")
        lines += [f"      {problem}" for problem in checkpoint["problems"][:_SHOWN]]
        if checkpoint["needs"]:
            lines.append(f"      needs {_some(checkpoint['needs'])}")
    if whole := [file["path"] for file in report["files"] if not file["problem"]]:
        lines.append(f"Stored beside the checkpoints: {_some(whole)}")
    flawed = [file for file in report["files"] if file["problem"]]
    lines += [f"Not stored: {file['path']}: {file['problem']}" for file in flawed[:_SHOWN]]
    if report["logs"]:
        lines.append(f"Logs, mirrored and not restored: {_some(report['logs'])}")
    if report["resume"]:
        lines.append(f"A run would resume from: {report['resume']}")
    else:
        lines.append("There is no complete checkpoint.")
    if report["caveat"]:
        lines.append(f"Note: {report['caveat']}.")
    return lines


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
