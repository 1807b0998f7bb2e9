"""Tokens and text as people see them: in quotes, with an escape for all that is invisible.

What is spelled so cannot drive a terminal or forge a line, and reads back as the same bytes.
"""

import re
from collections.abc import Sequence

import regex
from tabulate import tabulate

from ray_bpe.logs import one_line
from ray_bpe.tokenizer.model import Model

# Python would call some that are invisible printable, such as fillers and variation selectors.
_TO_ESCAPE = regex.compile(r"(?! )[\\\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"(?:\t.*)?')
_ESCAPE = re.compile(
    r'\\(x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|U00(?:0[1-9a-f]|10)[0-9a-f]{4}|[nrt"\\])'
)
_NAMED = {"n": "\n", "r": "\r", "t": "\t"}


def escaped(data: bytes, limit: int | None = None) -> str:
    r"""Spell the first `limit` characters. A byte that is only part of one is `\xNN`."""
    text = data.decode(errors="surrogateescape")
    shown = _TO_ESCAPE.sub(lambda found: escaped_character(found[0]), text[:limit])
    return shown + "…" * (len(text) > (limit or len(text)))


def escaped_character(character: str) -> str:
    code = ord(character)
    if 0xDC80 <= code <= 0xDCFF:
        return f"\\x{code & 0xFF:02x}"
    # Python would write U+0080 as \x80, which here is one byte.
    if 0x80 <= code <= 0xFF:
        return f"\\u{code:04x}"
    return character.encode("unicode_escape").decode()


def quoted(data: bytes, limit: int | None = None) -> str:
    return '"' + escaped(data, limit).replace('"', '\\"') + '"'


def readings(text: str, model: Model) -> list[bytes]:
    """Return the tokens that a user may mean: what the text quotes before any tab, and itself."""
    inner = _QUOTED.fullmatch(text)
    meant = [*([unescaped(inner[1])] if inner else []), text.encode(errors="surrogateescape")]
    as_pieces = [data.replace("▁".encode(), b" ") for data in meant if model.recipe.sentencepiece]
    return meant + as_pieces


def unescaped(text: str) -> bytes:
    def meant(escape: re.Match[str]) -> str:
        kind, digits = escape[1][0], escape[1][1:]
        if not digits:
            return _NAMED.get(kind, kind)
        code = int(digits, 16)
        return chr(0xDC00 + code if kind == "x" and code >= 0x80 else code)

    return _ESCAPE.sub(meant, text).encode(errors="surrogateescape")


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], figures: slice = slice(0)) -> str:
    """The columns of `figures` go to the right, and all others to the left."""
    columns = range(len(headings or rows[0]))
    sides = ["right" if column in columns[figures] else "left" for column in columns]
    headings, *rows = (list(map(one_line, row)) for row in (headings, *rows))
    return tabulate(
        rows,
        headings,
        tablefmt="plain",
        colalign=sides,
        disable_numparse=True,
        preserve_whitespace=True,
    )
