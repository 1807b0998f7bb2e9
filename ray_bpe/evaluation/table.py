"""The report as tables for a terminal. The page shows the same cells."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ray_bpe.evaluation.figures import Evaluated, Figures, InFewLines, Listed, Report, Token
from ray_bpe.evaluation.quoting import quoted, table
from ray_bpe.logs import plural

HEADINGS = ("Bytes/token", "Tokens/word", "Tokens", "Vocabulary", "Used", "Round trip")
_SHOWN_TOKENS = 3
_SHOWN_CHARACTERS = 16
_REPEATS = 5


class Row(NamedTuple):
    name: str
    values: list[float]  # one for each tokenizer
    best: float


class Matrix(NamedTuple):
    """One figure for every source and tokenizer, and a last row that sums them up."""

    title: str
    meaning: str
    rows: list[Row]


def render_table(report: Report) -> str:
    figures, tokens, waste = [], [], []
    for source, rows in report.groups():
        for tokenizer, found in rows:
            names = source, tokenizer.name
            longest = (f"{_brief(t)} ({t.length:,})" for t in found.longest)
            rarest = (f"{_brief(t)} ({t.count:,})" for t in found.rarest[:_SHOWN_TOKENS])
            figures.append([*names, *cells(tokenizer, found)])
            tokens.append([*names, next(longest), " ".join(rarest)])
    for tokenizer in report.tokenizers:
        for title, listed in waste_of(tokenizer):
            examples = " ".join(map(_brief, listed.examples[:_SHOWN_TOKENS]))
            waste.append([tokenizer.name, title, f"{len(listed.ids):,}", examples])
    tables = [
        table(["Source", "Tokenizer", *HEADINGS], figures, slice(2, None)),
        table(["Source", "Tokenizer", "Longest (bytes)", "Rarest (uses)"], tokens, slice(0)),
        table(["Tokenizer", "Tokens that", "Number", "Examples"], waste, slice(2, 3)),
    ]
    for matrix in matrices(report):
        headings = [matrix.title, *(tokenizer.name for tokenizer in report.tokenizers)]
        lines = [[row.name, *(f"{value:.3f}" for value in row.values)] for row in matrix.rows]
        tables.append(table(headings, lines, slice(1, None)))
    if repeated := list(_repeated(report)):
        headings = ["Tokenizer", "In few lines", "Uses", "Lines", "The first of them"]
        tables.append(table(headings, repeated, slice(2, 4)))
    return "\n\n".join(tables)


def _repeated(report: Report) -> Iterator[list[str]]:
    """A token that is merely rare has about as many lines as uses."""
    for tokenizer in report.tokenizers:
        for token in listed.examples if (listed := tokenizer.waste.in_few_lines) else ():
            if token.count >= _REPEATS * token.lines:
                counts = f"{token.count:,}", str(token.lines)
                yield [tokenizer.name, _brief(token), *counts, quoted(token.line.encode(), 300)]


def matrices(report: Report) -> Iterator[Matrix]:
    if len(report.sources) > 1:
        lines = [
            Row(name, [f.bytes_per_token for _, f in rows], best_of(rows).bytes_per_token)
            for name, rows in report.groups()
        ]
        yield Matrix("Bytes/token", "More is better.", lines)
    if parities := [tokenizer.parity for tokenizer in report.tokenizers if tokenizer.parity]:
        costs = [(name, [p.relative_tokens[name] for p in parities]) for name in report.sources]
        costs.append(("(Gini)", [parity.gini for parity in parities]))
        meaning = "A tokenizer’s cheapest source is 1, and a Gini coefficient of 0 is parity."
        yield Matrix("Relative tokens", meaning, [Row(name, row, min(row)) for name, row in costs])


def best_of(rows: Sequence[tuple[Evaluated, Figures]]) -> Figures:
    """A tokenizer that loses text needs fewer tokens, so it wins only where all do."""
    return min((figures for _, figures in rows), key=lambda f: (not f.round_trips, f.tokens))


def waste_of(tokenizer: Evaluated) -> Iterator[tuple[str, Listed | InFewLines]]:
    """Yield each list with the words that complete "tokens that"."""
    waste = tokenizer.waste
    yield "never occur", waste.unused
    if waste.unreachable:
        yield "no text can reach", waste.unreachable
    yield f"occur in under {plural(waste.min_documents, 'document')}", waste.in_few_documents
    if waste.in_few_lines:
        yield f"occur in under {plural(waste.min_lines or 0, 'distinct line')}", waste.in_few_lines


def cells(tokenizer: Evaluated, figures: Figures) -> list[str]:
    """Return one cell for each of the `HEADINGS`."""
    round_trip = "normalised" if figures.changes_text else "yes"
    return [
        f"{figures.bytes_per_token:.3f}",
        "-" if figures.tokens_per_word is None else f"{figures.tokens_per_word:.3f}",
        f"{figures.tokens:,}",
        f"{tokenizer.vocab_size:,}",
        f"{figures.vocab_used:.1%}",
        round_trip if figures.round_trips else "NO",
    ]


def _brief(token: Token) -> str:
    return quoted(bytes.fromhex(token.hex), _SHOWN_CHARACTERS)
