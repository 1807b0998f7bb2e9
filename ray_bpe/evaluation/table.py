"""The report as text for a terminal. The page shows the same cells."""

import unicodedata
from collections.abc import Sequence

from ray_bpe.evaluation.figures import Evaluated, Figures, Report, Token
from ray_bpe.logs import one_line

HEADINGS = ("Bytes/token", "Tokens/word", "Tokens", "Vocabulary", "Used", "Round trip")
_SHOWN_TOKENS = 3
_SHOWN_CHARACTERS = 16


def render_table(report: Report) -> str:
    figures = [["Source", "Tokenizer", *HEADINGS]]
    tokens = [["Source", "Tokenizer", "Longest (bytes)", "Rarest (uses)"]]
    for source, rows in report.groups():
        for tokenizer, found in rows:
            names = one_line(source), one_line(tokenizer.name)
            longest = (f"{_brief(t)} ({t.length:,})" for t in found.longest[:_SHOWN_TOKENS])
            rarest = (f"{_brief(t)} ({t.count:,})" for t in found.rarest[:_SHOWN_TOKENS])
            figures.append([*names, *cells(tokenizer, found)])
            tokens.append([*names, next(longest), " ".join(rarest)])
    return f"{_aligned(figures, text_columns=2)}\n\n{_aligned(tokens, text_columns=4)}"


def cells(tokenizer: Evaluated, figures: Figures) -> list[str]:
    """One for each of the `HEADINGS`."""
    return [
        f"{figures.bytes_per_token:.3f}",
        "-" if figures.tokens_per_word is None else f"{figures.tokens_per_word:.3f}",
        f"{figures.tokens:,}",
        f"{tokenizer.vocab_size:,}",
        f"{figures.vocab_used:.1%}",
        "yes" if figures.round_trips else "NO",
    ]


def escaped(token: Token, limit: int) -> str:
    r"""Its first `limit` characters. A byte that is only part of a character is `\xNN`."""
    text = bytes.fromhex(token.hex).decode(errors="surrogateescape")
    return "".join(map(escaped_character, text[:limit])) + "…" * (len(text) > limit)


def escaped_character(character: str) -> str:
    code = ord(character)
    if 0xDC80 <= code <= 0xDCFF:
        return f"\\x{code & 0xFF:02x}"
    # Python would write U+0080 as \x80, which here is one byte.
    if 0x80 <= code <= 0xFF and not character.isprintable():
        return f"\\u{code:04x}"
    return one_line(character.replace("\\", "\\\\"))


def _brief(token: Token) -> str:
    return '"' + escaped(token, _SHOWN_CHARACTERS).replace('"', '\\"') + '"'


def _aligned(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Text goes to the left, and figures to the right."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - _width(cell))
        return cell + padding if column < text_columns else padding + cell

    return "\n".join("  ".join(map(padded, range(len(row)), row)).rstrip() for row in rows)


def _width(text: str) -> int:
    """In a terminal's cells: a mark takes none, and an East Asian character two."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in spacing)
