"""SentencePiece's encoding, said in merges, so that the one encoder can run it.

Any two pieces that spell a third may join, and the highest score goes first. So each division of a
piece is a merge, and merges of equal score share a rank. A character without a piece starts as its
byte pieces or as the unknown id, which no merge uses.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Int64s
from ray_bpe.kernels.strings import Strings, offsets_of
from ray_bpe.kernels.tally import Tally
from ray_bpe.pretokenize.pieces import piece_of, token_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer.model import Model, text_of
from ray_bpe.tokenizer.packed import PackedMerges, as_rows
from ray_bpe.tokenizer.words import SYMBOL_BYTES, Alphabet, Merges, Words


def divisions(ids: Mapping[bytes, int], tokens: Iterable[bytes]) -> Merges:
    """List each way to make these tokens of two others, the longer left part first."""
    known, (data, offsets) = Tally(), Strings.of(tokens)
    known.add(Strings.of(ids))  # which get the first entries
    cuts = np.setdiff1d(np.flatnonzero(data & 0xC0 != 0x80), offsets, assume_unique=True)
    owners = offsets.searchsorted(cuts) - 1
    order = np.lexsort((-cuts, owners))
    cuts, starts, ends = cuts[order], offsets[owners], offsets[owners + 1]
    lefts = known.enter(data, starts, cuts)
    some = np.flatnonzero(lefts < len(ids))
    rights, wholes = (known.enter(data, firsts[some], ends[some]) for firsts in (cuts, starts))
    entries = np.column_stack((lefts[some], rights, wholes))[rights < len(ids)]
    return np.pad(np.fromiter(ids.values(), np.int64)[entries], ((0, 0), (0, 1)))


def _priorities(model: Model) -> Int64s:
    """Order the scores as SentencePiece does, for which 0 is greater than -0."""
    bits = model.all_scores().view(np.int64)
    return np.where(bits < 0, bits ^ (2**63 - 1), bits)


def merged_by_score(model: Model) -> Model:
    """Give a model the merges that its pieces and scores mean.

    Of equals the longer left part is first. That is how a reader who knows no equal ranks comes
    nearest to taking the leftmost, as in a run of spaces.
    """
    ordinary = model.ordinary_tokens()
    rows, lengths = divisions(ordinary, ordinary), np.fromiter(map(len, model.tokens), np.int64)
    order = np.lexsort(
        (-lengths[rows[:, 1]], -lengths[rows[:, 0]], ~_priorities(model)[rows[:, 2]])
    )
    return replace(model, merges=PackedMerges(rows[order]))


def shared_ranks(model: Model) -> Int64s | None:
    """Give each merge the row of the first in its run of equal scores."""
    if not model.scores:
        return None
    scores = _priorities(model)[as_rows(model.merges)[:, 2]]
    return np.maximum.accumulate(np.arange(len(scores)) * (np.diff(scores, prepend=0) != 0))


def lacking_characters(model: Model) -> list[str]:
    """List those that are no piece themselves, and that SentencePiece still joins into pieces."""
    ordinary = model.ordinary_tokens()
    within = set(b"".join(ordinary).decode()) if model.scores else set()
    return sorted(c for c in within if c.encode() not in ordinary and c != "▁")


def encoding_recipe(model: Model) -> Recipe:
    """Add the pairs of bytes between which text may not be divided."""
    if not (options := model.recipe.sentencepiece):
        return model.recipe
    ordinary = model.ordinary_tokens()
    named = (form for text in model.added for form in (text.encode(), token_of(text)))
    data, offsets = Strings.of([*ordinary, *named])
    is_inner = np.ones(len(data) + 1, np.bool_)
    is_inner[offsets] = False
    joins, at = np.full((256, 256), model.whole_words, np.uint8), np.flatnonzero(is_inner)
    joins[data[at - 1], data[at]] = 1
    is_known = b" " in ordinary and ordinary[b" "] not in model.unused_ids
    if not (is_known or options.byte_fallback):  # so a run of unknown text may span a space
        joins[:, ord(" ")] = joins[ord(" ")] = 1
    return model.recipe._replace(joins=joins.tobytes())


class PieceMerges(NamedTuple):
    """What the encoder runs, and what is left to do after it."""

    alphabet: Alphabet
    merges: Merges
    ranks: Int64s | None
    # By symbol, the ids that it stands for, as `Words.as_strings`. None if each is its own id.
    expansions: Strings | None
    fused_id: int | None  # a run of these is one

    @staticmethod
    def of(model: Model) -> "PieceMerges":
        """A character that needs a symbol, and has no piece, gets one past the vocabulary."""
        size, ordinary = len(model.tokens), model.ordinary_tokens()
        fallback = model.byte_ids or (model.unknown_id or 0,) * 256
        lacking = {*map(str.encode, lacking_characters(model))}
        extra = sorted(lacking | ({b" "} - ordinary.keys()))  # a space has the bytes of `▁`
        wider = replace(model, tokens=(*model.tokens, *extra))
        wider = merged_by_score(wider) if lacking else wider
        ordinary |= {token: i for i, token in enumerate(extra, size)}
        bytes_first = {bytes([byte]): i for byte, i in enumerate(fallback) if i >= 0} | ordinary
        alphabet, expansions = Alphabet.of(bytes_first, wider.characters()), None
        if extra or model.unused_ids:
            ids = [[i] for i in range(size)]
            ids += ([fallback[byte] for byte in piece_of(token).encode()] for token in extra)
            for i in model.unused_ids:  # unless it is taken apart, it is a character with no piece
                ids[i] = [fallback[byte] for byte in piece_of(model.tokens[i]).encode()]
            operands = last_operands(wider, list(model.unused_ids))
            for i in sorted(operands, key=lambda i: len(model.tokens[i])):
                ids[i] = ids[operands[i][0]] + ids[operands[i][1]]
            expansions = Strings.of(np.array(some, np.int32).tobytes() for some in ids)
        fused_id = None if model.byte_ids else model.unknown_id
        return PieceMerges(
            alphabet, as_rows(wider.merges), shared_ranks(wider), expansions, fused_id
        )

    def finished(self, words: Words) -> Words:
        symbols, offsets = words
        if self.expansions:
            offsets = offsets_of(self.expansions.lengths()[symbols] // SYMBOL_BYTES)[offsets]
            symbols = self.expansions.concatenate(symbols).view(np.int32)
        if self.fused_id is None:
            return Words(symbols, offsets)
        unknown = np.flatnonzero(symbols == self.fused_id)
        repeats = np.setdiff1d(unknown[1:][np.diff(unknown) == 1], offsets)
        return Words(np.delete(symbols, repeats), offsets - np.searchsorted(repeats, offsets))


def last_operands(model: Model, ids: list[int]) -> dict[int, tuple[int, int]]:
    """Find the pair that ends the encoding of each token alone: it forms the same way anywhere."""
    ids = [i for i in ids if model.unit == "byte" or text_of(model.tokens[i])]
    if not ids:
        return {}
    alphabet = Alphabet.of(model.ordinary_tokens(), model.characters())
    symbols, offsets = alphabet.spell(Strings.of(model.tokens[i] for i in ids))
    merges = tuple(model.merges)
    rows = {merge[:2]: row for row, merge in reversed(list(enumerate(merges)))}
    shared = shared_ranks(model)
    ranks = rows if shared is None else {pair: shared.item(row) for pair, row in rows.items()}
    last = {}
    for i, (start, end) in zip(ids, pairwise(offsets.tolist()), strict=True):
        word = symbols[start:end].tolist()
        while len(word) > 2 and (
            next_merges := [(ranks[p], at) for at, p in enumerate(pairwise(word)) if p in ranks]
        ):
            _, at = min(next_merges)
            word[at : at + 2] = [merges[rows[word[at], word[at + 1]]].result]
        if len(word) == 2 and (word[0], word[1]) in ranks:
            last[i] = word[0], word[1]
    return last
