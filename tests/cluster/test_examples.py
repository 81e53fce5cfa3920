"""The walk-through in docs/getting-started.md, command for command."""

import re

import pytest

from tests.cluster.harness.shell import ROOT, run


def commands_under(heading):
    page = (ROOT / "docs" / "getting-started.md").read_text()
    return re.search(rf"## {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]


@pytest.mark.slow
def test_getting_started_kills_and_resumes_the_example(ns):
    script = f'kubectl() {{ command kubectl --namespace {ns.name} "$@"; }}\n'
    script += "".join(map(commands_under, ["Give it a bucket", "Train, kill and resume"]))

    output = run("timeout", "800", "bash", "-e", "-c", script)

    assert "starting from /checkpoints/checkpoint-" in output
    assert ns.status("gpt")["restarts"] == 1
