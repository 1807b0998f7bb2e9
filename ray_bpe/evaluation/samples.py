"""Excerpts of a source, coloured by token."""

import html
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from ray_bpe.corpus.splits import Split
from ray_bpe.corpus.totals import Totals
from ray_bpe.evaluation.table import escaped_character
from ray_bpe.evaluation.worker import Meter

_SAMPLE_CHARACTERS = 400
_SAMPLE_LINES = 8
_SAMPLE_DOCUMENTS = 3
_SHADES = 5  # page.css has a class and a variable for each
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling of Persian, Hindi and emoji


def excerpts_of(meter: Meter, whole_files: Split) -> list[str]:
    """From the first documents: a few hundred characters in all."""
    documents = (
        document
        for texts, continues in meter.texts(whole_files, Totals())
        for document in texts.to_list()[int(continues) :]
    )
    excerpts, characters, lines = [], _SAMPLE_CHARACTERS, _SAMPLE_LINES
    for document in islice(documents, _SAMPLE_DOCUMENTS):
        kept = _middle(document.decode(), characters).splitlines(keepends=True)[:lines]
        excerpts.append("".join(kept))
        characters, lines = characters - len(excerpts[-1]), lines - len(kept)
        if not (characters and lines):
            break
    return excerpts


def _middle(text: str, length: int) -> str:
    """A long document often opens with a header. The excerpt starts a line, if one is near."""
    start = max(0, len(text) - length) // 2
    line = text.rfind("\n", 0, start) + 1
    start = line if start - line < length else start
    return text[start : start + length]


def coloured(ids: Sequence[int], tokens: Sequence[bytes]) -> str:
    """HTML. A character that several tokens share stays whole, with a stripe for each byte."""
    spans = []
    characters = _characters([tokens[i] for i in ids])
    for owners, run in groupby(characters, key=lambda character: character[1]):
        text = "".join(_visible(character) for character, _ in run)
        title = " ".join(str(ids[owner]) for owner in dict.fromkeys(owners))
        spans.append(f'<span {_paint(owners)} title="{title}">{text}</span>')
    return "".join(spans)


def _characters(tokens: Sequence[bytes]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each with the position of its token, or if it has several, of the token of each byte."""
    owner_of_byte = (position for position, token in enumerate(tokens) for _ in token)
    for character in b"".join(tokens).decode():
        owners = tuple(islice(owner_of_byte, len(character.encode())))
        yield character, owners[:1] if owners[0] == owners[-1] else owners


def _paint(owners: Sequence[int]) -> str:
    if len(owners) == 1:
        return f'class="s{owners[0] % _SHADES}"'
    stripes = (
        f"var(--s{owner % _SHADES}) 0 {(i + 1) / len(owners):.0%}" for i, owner in enumerate(owners)
    )
    return f'class="shared" style="background:linear-gradient(90deg,{",".join(stripes)})"'


def _visible(character: str) -> str:
    if character == "\n":
        return "<i>↵</i>\n"
    if character.isprintable() or character in _JOINERS or unicodedata.category(character) == "Zs":
        return html.escape(character)
    return f"<i>{escaped_character(character)}</i>"
