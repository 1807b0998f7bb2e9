"""The charts of the README and the manual, as SVG."""

import math
from html import escape

_WIDTH, _LABELS, _BARS, _ROW = 760, 240, 430, 24
_OURS, _THEIRS = "#2563eb", "#9ca3af"


def render(seconds_by_corpus):
    """From {corpus title: {trainer: seconds}}. Each corpus has its own scale."""
    shapes, y = [], 8
    for title, seconds in seconds_by_corpus.items():
        shapes.append(f'<text x="12" y="{y + 17}" font-weight="bold">{escape(title)}</text>')
        for name, value in sorted(seconds.items(), key=lambda item: item[1]):
            y += _ROW
            length = _BARS * value / max(seconds.values())
            fill = _OURS if name.startswith("ray_bpe") else _THEIRS
            shapes += [
                f'<text x="{_LABELS - 8}" y="{y + 16}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LABELS}" y="{y + 3}" width="{length:.0f}" height="18" fill="{fill}"/>',
                f'<text x="{_LABELS + length + 6:.0f}" y="{y + 16}">{value:.1f} s</text>',
            ]
        y += _ROW + 12
    return _svg(shapes, y)


def render_curves(curves, title, unit):
    """From {name: {x: seconds}}, with both axes logarithmic."""
    xs, times = (
        sorted(next(iter(curves.values()))),
        [t for c in curves.values() for t in c.values()],
    )
    low, high = math.floor(math.log10(min(times))), math.ceil(math.log10(max(times)))

    def at(x, seconds):
        across = math.log(x / xs[0]) / math.log(xs[-1] / xs[0])
        return round(90 + 580 * across), round(
            340 - 290 * (math.log10(seconds) - low) / (high - low)
        )

    shapes = [f'<text x="12" y="25" font-weight="bold">{escape(title)}</text>']
    for seconds in (10**power for power in range(low, high + 1)):
        (left, y), (right, _) = at(xs[0], seconds), at(xs[-1], seconds)
        shapes.append(f'<path d="M{left} {y}H{right}" stroke="#e5e7eb"/>')
        shapes.append(f'<text x="{left - 10}" y="{y + 5}" text-anchor="end">{seconds:,} s</text>')
    shapes += [f'<text x="{at(x, 1)[0]}" y="362" text-anchor="middle">{x:,}</text>' for x in xs]
    shapes.append(f'<text x="380" y="386" text-anchor="middle">{escape(unit)}</text>')
    for name, curve in curves.items():
        points = [at(x, seconds) for x, seconds in curve.items()]
        line = " ".join(f"{x},{y}" for x, y in points)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{_OURS}" stroke-width="2"/>')
        shapes += [f'<circle cx="{x}" cy="{y}" r="3" fill="{_OURS}"/>' for x, y in points]
        shapes.append(
            f'<text x="{points[-1][0] + 10}" y="{points[-1][1] + 5}">{escape(name)}</text>'
        )
    return _svg(shapes, 400)


def _svg(shapes, height):
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="14" fill="#111827">'
    )
    return "\n".join(
        [opening, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"]
    )
