"""The README's bar chart, as SVG."""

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
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" '
        'font-family="sans-serif" font-size="14" fill="#111827">'
    )
    return "\n".join(
        [opening, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"]
    )
