"""Other projects' scripts, which are fetched for a test and never committed."""

import os
import subprocess
import urllib.request
from pathlib import Path

import pytest

MIRRORS = "PITON_TEST_MIRRORS"
"""A folder with a git directory OWNER+NAME/repo for each repository, to be used for GitHub."""


def fetch(upstream, folder):
    for name in upstream.files:
        (folder / name).write_bytes(_read(upstream, name))


def _read(upstream, name):
    if mirrors := os.environ.get(MIRRORS):
        clone = Path(mirrors, upstream.repository.replace("/", "+"), "repo")
        return subprocess.check_output(["git", "-C", clone, "show", f"{upstream.commit}:{name}"])
    url = f"https://raw.githubusercontent.com/{upstream.repository}/{upstream.commit}/{name}"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return response.read()
    except OSError as error:
        pytest.skip(f"cannot fetch {url} ({error}); with no network, name clones in {MIRRORS}")
