"""Draws the chart of docs/performance.md from that page's first table."""

import re

from tests.e2e.service import ROOT

PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "images" / "performance.svg"
ROW = re.compile(r"^\| (Q4_K_M|16-bit) \| `(\w+)` \| ([\d.]+) \| ([\d.]+) \| \**([\d.]+)", re.MULTILINE)
WIDTH, LEFT, LONGEST, TOP, PITCH, BAR = 680, 130, 460, 52, 42, 15
OURS, PEER = "#2563eb", "#9ca3af"


def draw():
    rows = ROW.findall(PAGE.read_text())
    scale, height = LONGEST / max(float(rate) for row in rows for rate in row[2:4]), TOP + PITCH * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-size="13"'
        ' font-family="sans-serif" fill="#111827">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        '<text x="16" y="28" font-weight="bold">SmolLM2-1.7B: tokens a second, over HTTP on two cores</text>',
        *_bar(490, 16, BAR, OURS, "ours"),
        *_bar(560, 16, BAR, PEER, "llama.cpp"),
    ]
    for index, (weights, workload, ours, peer, ratio) in enumerate(rows):
        y = TOP + PITCH * index
        parts.append(f'<text x="{LEFT - 10}" y="{y + BAR + 5}" text-anchor="end">{weights}, {workload}</text>')
        parts += _bar(LEFT, y, scale * float(ours), OURS, f'<tspan font-weight="bold">{ratio}×</tspan>')
        parts += _bar(LEFT, y + BAR + 1, scale * float(peer), PEER, "")
    return "\n".join([*parts, "</svg>\n"])


def _bar(x, y, length, colour, label):
    yield f'<rect x="{x}" y="{y}" width="{length:.0f}" height="{BAR}" fill="{colour}"/>'
    if label:
        yield f'<text x="{x + length + 6:.0f}" y="{y + 12}">{label}</text>'


if __name__ == "__main__":
    CHART.write_text(draw())
