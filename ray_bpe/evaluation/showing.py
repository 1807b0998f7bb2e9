"""`ray-bpe encode --show`: a line for each pretoken, with its tokens and their ids."""

import functools
from collections.abc import Iterable, Iterator
from itertools import chain, cycle, starmap
from unicodedata import east_asian_width

import numpy as np

from ray_bpe.evaluation.quoting import quoted
from ray_bpe.formats.foreign import ForeignModel, whole_text
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.pieces import Pieces
from ray_bpe.runtime.memory import Allowance
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.streaming import from_cut_to_cut
from ray_bpe.tokenizer.words import Words

_COLOURS = ("36", "33", "32", "35")  # of text, which suit dark and light terminals
_COLUMN = 20
_CACHED_LINES, _CACHED_BYTES = 1 << 17, 64  # of a pretoken


def shown(
    model: Model,
    texts: Iterable[str],
    specials_as_text: bool,
    add_special_tokens: bool,
    allowance: Allowance,
    is_coloured: bool,
) -> Iterator[bytes]:
    """The ids are those that `streaming.encoded` gives."""
    token = functools.cache(lambda i: quoted(model.tokens[i]))

    def cell(i: int, colour: str) -> str:
        if is_coloured:
            return f"\x1b[{colour}m{token(i)}\x1b[0m \x1b[2m{i}\x1b[0m"
        return f"{token(i)} {i}"

    def line(name: str, ids: Iterable[int]) -> bytes:
        padding = " " * (_COLUMN - sum(1 + (east_asian_width(c) in "WF") for c in name[:_COLUMN]))
        return f"{name}{padding}  {'  '.join(map(cell, ids, cycle(_COLOURS)))}\n".encode()

    def row(pretoken: bytes, ids: bytes) -> bytes:
        return line(quoted(pretoken), memoryview(ids).cast("i"))

    def rows(number: int, block: Strings) -> bytes:
        pretokens, ids = _divided(encoder, block, number > 0)
        pairs = zip(pretokens.to_list(), ids.as_strings().to_list(), strict=True)
        return b"".join([(cached if len(p) <= _CACHED_BYTES else row)(p, i) for p, i in pairs])

    if isinstance(model, ForeignModel):
        text = whole_text(texts, allowance)
        words = model.start(not specials_as_text).words(text, add_special_tokens)
        return (line("(template)" if word is None else quoted(word), ids) for word, ids in words)
    encoder = Encoder.of_texts(model, specials_as_text, allowance.cache_bytes())
    cached = functools.lru_cache(_CACHED_LINES)(row)
    blocks = from_cut_to_cut(map(str.encode, texts), encoder.pretokenizer, allowance)
    of_text: Iterable[bytes] = starmap(rows, enumerate(blocks))
    slots = model.template_ids() if add_special_tokens else [None]
    of_text = list(of_text) if slots.count(None) > 1 else of_text
    return chain.from_iterable(of_text if i is None else [line("(template)", [i])] for i in slots)


def _divided(encoder: Encoder, block: Strings, continues: bool) -> tuple[Strings, Words]:
    """Return the pretokens, and the ids of each."""
    pieces = encoder.pretokenizer.separator.separate(block, continues)
    pretokens = encoder.pretokenizer.pretokenize_pieces(pieces)
    data, edges = pretokens
    if options := encoder.pretokenizer.recipe.sentencepiece:
        # It has no pretokens. Of the places where no piece can join, those at a word's edge serve.
        spaces = np.flatnonzero(data == ord(" ")) + options.treat_whitespace_as_suffix
        edges = np.union1d(pieces.strings.offsets, np.intersect1d(edges, spaces))
    owners, shown = (
        pieces.strings.offsets.searchsorted(edges[:-1], "right") - 1,
        Strings(data, edges),
    )
    divided = Pieces(shown, pieces.kinds[owners], pieces.tokens[owners], pieces.documents)
    return shown, encoder.encode_pretokens(divided, pretokens)
