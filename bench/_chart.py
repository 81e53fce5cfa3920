"""Medians and their spread, as a Markdown table and an SVG chart.

Results are {row: {client: [sample, ...]}}.
"""

from html import escape
from statistics import median

from bench._clients import LIMIT, PITON

_PANEL, _LINE, _BARS = 440, 17, 250


def middle(samples, figure):
    return median(sample[figure] for sample in samples)


def spread(values, unit=1, digits=2):
    low, middle, high = (f"{unit * each(values):.{digits}f}" for each in (min, median, max))
    return f"{middle} ({low}-{high})"


def table(results):
    lines = [
        "| Work | Client | Wall, s (range) | CPU, s | Peak, MiB | Data on the link |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for row, clients in results.items():
        for client, samples in clients.items():
            walls = [sample["wall"] for sample in samples]
            share = f"{middle(samples, 'share'):.1%}" if "share" in samples[0] else ""
            wall = spread(walls) if walls[1:] else f"{walls[0]:.2f} (one run)"
            lines.append(
                f"| {row} | {client} | {wall} "
                f"| {middle(samples, 'cpu'):.2f} | {middle(samples, 'memory'):.0f} | {share} |"
            )
    return "\n".join(lines)


def summary(results):
    lines = ["| Work | Fastest peer | Piton's speed | Piton's CPU |", "|---|---|--:|--:|"]
    for row, clients in results.items():
        # The machine's speed drifts, so only those that took every turn can be compared.
        turns = len(clients.get(PITON, ()))
        peers = [c for c in clients if c not in (PITON, LIMIT) and len(clients[c]) == turns]
        if peers:
            best = min(peers, key=lambda name: middle(clients[name], "wall"))
            speed = middle(clients[best], "wall") / middle(clients[PITON], "wall")
            cpu = middle(clients[PITON], "cpu") / middle(clients[best], "cpu")
            lines.append(f"| {row} | {best} | {speed:.2f}x | {cpu:.2f}x |")
    return "\n".join(lines)


def chart(results):
    height = _LINE * (max(map(len, results.values())) + 3)
    panels = [
        f'<g transform="translate({index % 2 * _PANEL},{index // 2 * height})">{_panel(*row)}</g>'
        for index, row in enumerate(results.items())
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * _PANEL}" '
        f'height="{height * -(-len(panels) // 2)}" font-family="sans-serif" font-size="12">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(panels)}</svg>\n'
    )


def _panel(row, clients):
    scale = _BARS / max(sample["wall"] for samples in clients.values() for sample in samples)
    shapes = [f'<text x="10" y="{_LINE}" font-weight="bold">{escape(row)}</text>']
    for index, (client, samples) in enumerate(clients.items()):
        walls, y = [sample["wall"] for sample in samples], _LINE * (index + 2)
        colour = {PITON: "#d9480f", LIMIT: "#dee2e6"}.get(client, "#91a7b8")
        low, high = (110 + scale * wall for wall in (min(walls), max(walls)))
        shapes.append(
            f'<text x="104" y="{y}" text-anchor="end">{client}</text>'
            f'<rect x="110" y="{y - 11}" width="{scale * median(walls):.1f}" height="13" '
            f'fill="{colour}"/><path d="M{low:.1f} {y - 4}H{high:.1f}" stroke="black"/>'
            f'<text x="{high + 6:.1f}" y="{y}">{median(walls):.2f} s</text>'
        )
    return "".join(shapes)
