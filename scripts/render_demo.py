"""Draw the README's picture: `make demo 2>&1 | python scripts/render_demo.py > docs/demo.svg`."""

import re
import sys
from html import escape
from itertools import groupby

SHOWN = re.compile(r"== [3-8]|piton: (stored|resuming|stop|the save)|trainer: resumed|They ")
COLOURS = {"==": "#79c0ff", "They": "#7ee787"}
LINE_HEIGHT, WIDTH = 19, 780


def excerpt(lines):
    """Of several commits in a row, only the first."""
    shown = (re.sub(r"^[\d:]+ ", "", line.rstrip()) for line in lines if SHOWN.search(line))
    started = False
    for is_commit, group in groupby(shown, lambda line: line.startswith("piton: stored")):
        started = started or not is_commit
        yield from list(group)[: 1 if is_commit else None] if started else ()


lines = list(excerpt(sys.stdin))
height = LINE_HEIGHT * len(lines) + 24
print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}">')
print(f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#0d1117"/>')
print('<g font-family="monospace" font-size="14">')
for number, line in enumerate(lines, 1):
    colour = COLOURS.get(line.split()[0], "#c9d1d9")
    x, y = 14 if line.startswith("==") else 39, LINE_HEIGHT * number + 6
    print(f'<text x="{x}" y="{y}" fill="{colour}">{escape(line.removeprefix("== "))}</text>')
print("</g></svg>")
