"""The report as one HTML page, with a chart and with samples of text divided by token.

The page loads nothing and runs nothing. Names, tokens and samples come from outside. The templates
escape every value, and the page's policy would stop a script or a request even if they did not.
"""

import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import jinja2

from ray_bpe.corpus.splits import Split
from ray_bpe.corpus.totals import Totals
from ray_bpe.evaluation.figures import Evaluated, Figures, Report
from ray_bpe.evaluation.quoting import escaped, escaped_character
from ray_bpe.evaluation.table import HEADINGS, best_of, cells, matrices, waste_of
from ray_bpe.evaluation.usage import Vocabulary
from ray_bpe.evaluation.worker import Meter
from ray_bpe.logs import one_line, plural, size_text

# By source, for each tokenizer, the ids of each sample.
Samples = Mapping[str, Sequence[Sequence[list[int]]]]

_MOST_UNFOLDED_SOURCES = 4
_MOST_TICKS = 6
_SAMPLE_CHARACTERS = 400
_SAMPLE_LINES = 8
_SAMPLE_DOCUMENTS = 3
_SHADES = 5  # page.css has a class and a variable for each
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling of Persian, Hindi and emoji


def render_page(report: Report, vocabularies: Sequence[Vocabulary], samples: Samples) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    helpers = cells, chart_of, escaped, matrices, one_line, plural, size_text, spans_of, waste_of
    environment.globals |= {helper.__name__: helper for helper in (best_of, *helpers)}
    environment.globals["from_hex"] = bytes.fromhex
    return environment.get_template("page.html").render(
        report=report,
        vocabularies=vocabularies,
        samples=samples,
        headings=HEADINGS,
        is_folded=len(report.sources) > _MOST_UNFOLDED_SOURCES,
    )


class Frame(NamedTuple):
    left: int = 34
    right: int = 334
    top: int = 26
    bottom: int = 208
    width: int = 360
    height: int = 250


class Line(NamedTuple):
    tokenizer: int
    size: int
    ratio: float
    points: list[tuple[float, float]]  # the last is the tokenizer itself


class Chart(NamedTuple):
    frame: Frame
    size_ticks: list[tuple[float, int]]  # x, and the size
    ratio_ticks: list[tuple[float, float]]  # y, and the bytes a token
    lines: list[Line]


def chart_of(rows: Sequence[tuple[Evaluated, Figures]]) -> Chart:
    """Lay out bytes a token, from zero, against sizes on a logarithmic axis."""
    curves = [
        [(size, f.bytes / tokens) for size, tokens in f.curve or [(t.vocab_size, f.tokens)]]
        for t, f in rows
    ]
    sizes = [size for curve in curves for size, _ in curve]
    ratios = [ratio for curve in curves for _, ratio in curve]
    low = math.floor(math.log2(min(sizes)))
    high = max(math.ceil(math.log2(max(sizes))), low + 1)
    step = 2.0 ** math.ceil(math.log2(max(ratios) / _MOST_TICKS))
    steps = math.ceil(max(ratios) / step)
    left, right, top, bottom, *_ = frame = Frame()

    def x(size: int) -> float:
        return round(left + (right - left) * (math.log2(size) - low) / (high - low), 1)

    def y(ratio: float) -> float:
        return round(bottom - (bottom - top) * ratio / (steps * step), 1)

    powers = range(low, high + 1, math.ceil((high - low + 1) / _MOST_TICKS))
    return Chart(
        frame,
        [(x(2**power), 2**power) for power in powers],
        [(y(i * step), i * step) for i in range(steps + 1)],
        [Line(i, *c[-1], [(x(size), y(ratio)) for size, ratio in c]) for i, c in enumerate(curves)],
    )


class Span(NamedTuple):
    """The whole characters of one token, or one character that several tokens share."""

    ids: list[int]
    shades: list[int]  # one, or one for each byte of a shared character
    parts: list[tuple[str, bool]]  # text, and whether it stands in for an invisible character


def samples_of(meter: Meter, whole_files: Split) -> list[str]:
    """Take a few hundred characters in all from the first documents."""
    documents = (
        document
        for segment in whole_files.segments
        for texts, continues, *_ in meter.texts(segment, whole_files.reading, Totals())
        for document in texts.to_list()[int(continues) :]
    )
    samples, characters, lines = [], _SAMPLE_CHARACTERS, _SAMPLE_LINES
    for document in islice(documents, _SAMPLE_DOCUMENTS):
        kept = _middle(document.decode(), characters).splitlines(keepends=True)[:lines]
        samples.append("".join(kept))
        characters, lines = characters - len(samples[-1]), lines - len(kept)
        if not (characters and lines):
            break
    return samples


def _middle(text: str, length: int) -> str:
    """A long document often opens with a header. The sample starts a line, if one is near."""
    start = max(0, len(text) - length) // 2
    line = text.rfind("\n", 0, start) + 1
    start = line if start - line < length else start
    return text[start : start + length]


def spans_of(ids: Sequence[int], tokens: Sequence[bytes]) -> Iterator[Span]:
    characters = _characters([tokens[i] for i in ids])
    for owners, run in groupby(characters, key=lambda character: character[1]):
        parts = [part for character, _ in run for part in _visible(character)]
        shades = [owner % _SHADES for owner in owners]
        yield Span([ids[owner] for owner in dict.fromkeys(owners)], shades, parts)


def _characters(tokens: Sequence[bytes]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each with its token's position, or if it has several tokens, with each byte's."""
    owner_of_byte = (position for position, token in enumerate(tokens) for _ in token)
    # A vocabulary that lacks a byte leaves part of a character behind.
    for character in b"".join(tokens).decode(errors="surrogateescape"):
        owners = tuple(islice(owner_of_byte, len(character.encode(errors="surrogateescape"))))
        yield character, owners[:1] if owners[0] == owners[-1] else owners


def _visible(character: str) -> list[tuple[str, bool]]:
    if character == "\n":
        return [("↵", True), ("\n", False)]
    if character.isprintable() or character in _JOINERS or unicodedata.category(character) == "Zs":
        return [(character, False)]
    return [(escaped_character(character), True)]
