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
    """Each row compares Piton with its fastest peer. A row without peers is left to `alone`."""
    lines = [
        "| Work | Piton, s | Fastest peer, s | No work, s | Piton's speed "
        "| CPU, s: Piton, peer, MinIO | MiB: Piton, peer |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for row, clients in results.items():
        # The machine's speed drifts, so only those that took every turn can be compared.
        ours = clients.get(PITON, ())
        peers = [c for c in clients if c not in (PITON, LIMIT) and len(clients[c]) == len(ours)]
        if not peers:
            continue
        best = min(peers, key=lambda name: middle(clients[name], "wall"))
        theirs = clients[best]
        cpu = [middle(ours, "cpu"), middle(theirs, "cpu")]
        cpu += [middle(ours, "server")] if "server" in ours[0] else []
        cells = (
            row,
            walls(ours),
            f"{best} {walls(theirs)}",
            walls(clients[LIMIT]) if LIMIT in clients else "",
            f"{middle(theirs, 'wall') / middle(ours, 'wall'):.2f}",
            ", ".join(f"{seconds:.1f}" for seconds in cpu),
            f"{middle(ours, 'memory'):.0f}, {middle(theirs, 'memory'):.0f}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def alone(results):
    lines = ["| Work | Piton, s | Share of the bytes on the link |", "|---|--:|--:|"]
    for row, clients in results.items():
        if list(clients) == [PITON]:
            ours = clients[PITON]
            share = f"{middle(ours, 'share'):.1%}" if "share" in ours[0] else ""
            lines.append(f"| {row} | {walls(ours)} | {share} |")
    return "\n".join(lines) if lines[2:] else ""


def walls(samples):
    seconds = [sample["wall"] for sample in samples]
    return spread(seconds) if seconds[1:] else f"{seconds[0]:.2f}"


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
        times, y = [sample["wall"] for sample in samples], _LINE * (index + 2)
        colour = {PITON: "#d9480f", LIMIT: "#dee2e6"}.get(client, "#91a7b8")
        low, high = (110 + scale * wall for wall in (min(times), max(times)))
        shapes.append(
            f'<text x="104" y="{y}" text-anchor="end">{client}</text>'
            f'<rect x="110" y="{y - 11}" width="{scale * median(times):.1f}" height="13" '
            f'fill="{colour}"/><path d="M{low:.1f} {y - 4}H{high:.1f}" stroke="black"/>'
            f'<text x="{high + 6:.1f}" y="{y}">{median(times):.2f} s</text>'
        )
    return "".join(shapes)
