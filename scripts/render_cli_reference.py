"""Writes the reference at the end of docs/cli.md from the commands themselves."""

import inspect
import re
import textwrap
from pathlib import Path

import click

from piton_sidecar import cli
from piton_sidecar.cli import kubectl

PAGE = Path(__file__).resolve().parent.parent / "docs/cli.md"
MARK = "<!-- `make manifests` writes the rest of this page, from the commands' help. -->\n"


def render(page: str) -> str:
    root = click.Context(cli.piton, info_name="piton")
    parts = [page[: page.index(MARK)] + MARK.strip(), "Before the command:", _table(root)]
    for name in cli.COMMANDS:
        command = cli.load(name)
        context = click.Context(command, root, name)
        text, _, examples = inspect.cleandoc(command.help or "").partition("\b\n")
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
        parts += [f"### `piton {name}`", f"`{usage}`", _code(text.strip()), _table(context)]
        parts += ["```sh\n" + textwrap.dedent(examples.partition("\n")[2]) + "\n```"]
    plugin = click.Context(click.Command("kubectl piton", params=list(kubectl.OPTIONS)))
    parts += ["### Options that `kubectl piton` adds", _table(plugin)]
    return "\n\n".join(parts) + "\n"


def _table(context: click.Context) -> str:
    rows = [
        [f"`{record[0]}`", _code(param.help or "")]
        for param in context.command.params
        if isinstance(param, click.Option) and (record := param.get_help_record(context))
    ]
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    return "\n".join(["| Option | Meaning |", "|---|---|", *(f"| {line} |" for line in lines)])


def _code(text: str) -> str:
    return re.sub(r"--[a-z-]*", r"`\g<0>`", text)


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text()))
