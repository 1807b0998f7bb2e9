"""`ray-bpe encode --show`: a line for each pretoken, with its tokens and their ids."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, cycle, pairwise
from unicodedata import east_asian_width

import numpy as np

from ray_bpe.evaluation.quoting import quoted
from ray_bpe.formats.foreign import ForeignModel, Row, whole_text
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.pieces import Pieces
from ray_bpe.runtime.memory import Allowance
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.streaming import from_cut_to_cut

_COLOURS = ("36", "33", "32", "35")  # of text, which suit dark and light terminals
_COLUMN = 20


def shown(
    model: Model,
    texts: Iterable[str],
    specials_as_text: bool,
    add_special_tokens: bool,
    allowance: Allowance,
    is_coloured: bool,
) -> Iterator[bytes]:
    """The ids are those that `streaming.encoded` gives."""
    if isinstance(model, ForeignModel):
        text = whole_text(texts, allowance)
        rows = model.start(not specials_as_text).words(text, add_special_tokens)
    else:
        encoder = Encoder.of_texts(model, specials_as_text, allowance.cache_bytes())
        slots = model.template_ids() if add_special_tokens else [None]
        rows = _in_template(encoder, texts, slots, allowance)
    token, colours = functools.cache(lambda i: quoted(model.tokens[i])), cycle(_COLOURS)

    def cell(i: int) -> str:
        if is_coloured:
            return f"\x1b[{next(colours)}m{token(i)}\x1b[0m \x1b[2m{i}\x1b[0m"
        return f"{token(i)} {i}"

    for pretoken, ids in rows:
        name = "(template)" if pretoken is None else quoted(pretoken)
        padding = " " * (_COLUMN - sum(1 + (east_asian_width(c) in "WF") for c in name))
        yield f"{name}{padding}  {'  '.join(map(cell, ids))}\n".encode()


def _in_template(
    encoder: Encoder, texts: Iterable[str], slots: Sequence[int | None], allowance: Allowance
) -> Iterator[Row]:
    blocks = from_cut_to_cut(map(str.encode, texts), encoder.pretokenizer, allowance)
    of_text: Iterable[Row] = (r for i, b in enumerate(blocks) for r in _rows(encoder, b, i > 0))
    of_text = list(of_text) if slots.count(None) > 1 else of_text
    return chain.from_iterable(of_text if i is None else [(None, [i])] for i in slots)


def _rows(encoder: Encoder, block: Strings, continues: bool) -> Iterator[Row]:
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
    ids, offsets = encoder.encode_pretokens(divided, pretokens)
    for pretoken, (start, end) in zip(shown.to_list(), pairwise(offsets.tolist()), strict=True):
        yield pretoken, ids[start:end].tolist()
