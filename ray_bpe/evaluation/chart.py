"""Compression against vocabulary size, as SVG."""

import html
import math
from collections.abc import Sequence
from typing import NamedTuple

from ray_bpe.logs import one_line

_WIDTH, _HEIGHT = 360, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 34, 334, 26, 208
_MOST_TICKS = 6


class Line(NamedTuple):
    name: str
    style: str  # a class of page.css
    points: list[tuple[int, float]]  # size and bytes a token, by size; the last is the tokenizer


def render_chart(lines: Sequence[Line]) -> str:
    """Sizes are on a logarithmic axis, and bytes a token start at zero."""
    sizes = [size for line in lines for size, _ in line.points]
    ratios = [ratio for line in lines for _, ratio in line.points]
    low = math.floor(math.log2(min(sizes)))
    high = max(math.ceil(math.log2(max(sizes))), low + 1)
    step = 2.0 ** math.ceil(math.log2(max(ratios) / _MOST_TICKS))
    steps = math.ceil(max(ratios) / step)

    def x(size: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log2(size) - low) / (high - low), 1)

    def y(ratio: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * ratio / (steps * step), 1)

    shapes = [
        _label(0, 12, "start", "bytes a token"),
        _label((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "middle", "vocabulary size"),
    ]
    for ratio in (i * step for i in range(steps + 1)):
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(ratio)}H{_RIGHT}"/>')
        shapes.append(_label(_LEFT - 6, y(ratio) + 4, "end", f"{ratio:g}"))
    for power in range(low, high + 1, math.ceil((high - low + 1) / _MOST_TICKS)):
        shapes.append(f'<path class="grid" d="M{x(2**power)} {_TOP}V{_BOTTOM}"/>')
        shapes.append(_label(x(2**power), _BOTTOM + 16, "middle", f"{2**power:,}"))
    # The sizes of one run share a curve, so the shorter lines go on top.
    for _, style, points in sorted(lines, key=lambda line: -line.points[-1][0]):
        path = " ".join(f"{x(size)},{y(ratio)}" for size, ratio in points)
        shapes.append(f'<polyline class="{style}" points="{path}"/>')
    for name, style, (*_, (size, ratio)) in lines:
        title = f"<title>{html.escape(one_line(name))}: {ratio:.3f} at {size:,}</title>"
        shapes.append(
            f'<circle class="{style}" cx="{x(size)}" cy="{y(ratio)}" r="4">{title}</circle>'
        )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="Bytes a token against vocabulary size">{"".join(shapes)}</svg>'
    )


def _label(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{text}</text>'
