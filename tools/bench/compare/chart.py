"""A bar chart of ratios, as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from tools.bench.compare.ratios import Spread

WIDTH, LEFT, RIGHT, TOP, ROW = 860, 400, 790, 72, 26
# It brings its own background, since a page's theme need not be the system's.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.page { fill: #fff } .grid { stroke: #d1d9e0 } .ink { stroke: #1f2328 }
.bar { fill: #6cb0f5 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .grid { stroke: #3d444d }
  .ink { stroke: #e6edf3 } .bar { fill: #2a6fc9 }
}
"""


@dataclass(frozen=True)
class Bar:
    label: str
    ratio: Spread


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y + 4.5:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path class="{kind}" d="M{x1:.1f} {y1}L{x2:.1f} {y2}"/>'


def box(kind: str, x: float, y: float, width: float) -> str:
    return f'<rect class="{kind}" x="{x}" y="{y - 8}" width="{width:.1f}" height="16"/>'


def whisker(low: float, high: float, y: float) -> str:
    return f'<path class="ink" d="M{low:.1f} {y - 3}v6m0 -3H{high:.1f}m0 -3v6" fill="none"/>'


def draw(title: str, bars: Sequence[Bar]) -> str:
    largest = max(bar.ratio.high for bar in bars)
    step = 0.5 * math.ceil(largest / 4)
    ticks = math.ceil(largest / step)
    bottom = TOP + ROW * len(bars)

    def x(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * ratio / (ticks * step)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 32}" '
        f'viewBox="0 0 {WIDTH} {bottom + 32}" role="img">',
        f"<title>{escape(title)}</title><style>{STYLE}</style>",
        '<rect class="page" width="100%" height="100%" rx="6"/>',
        f'<text x="16" y="26" style="font-size:15px;font-weight:600">{escape(title)}</text>',
        whisker(16, 40, 50) + text(48, 50, "Range over the rounds"),
    ]
    for tick in (index * step for index in range(ticks + 1)):
        parts.append(line("grid", x(tick), TOP, x(tick), bottom))
        parts.append(text(x(tick), bottom + 14, f"{tick:g}×", "middle"))
    for index, bar in enumerate(bars):
        y, ratio = TOP + ROW * index + ROW // 2, bar.ratio
        parts += [
            text(LEFT - 10, y, bar.label, "end"),
            box("bar", LEFT, y, x(ratio.median) - LEFT),
            whisker(x(ratio.low), x(ratio.high), y),
            text(WIDTH - 16, y, f"{ratio.median:.2f}×", "end"),
        ]
    parts.append(line("ink", x(1), TOP, x(1), bottom))
    return "\n".join([*parts, "</svg>\n"])
