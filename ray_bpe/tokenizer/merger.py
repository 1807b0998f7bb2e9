"""This module holds what turns a pretoken into ids when no cache knows it: alphabet and merges."""

from typing import NamedTuple

import numpy as np

from ray_bpe.kernels.intrinsics import signed, unsigned
from ray_bpe.kernels.jit import Bytes, Int32s, MutBytes, MutInt32s, inline
from ray_bpe.tokenizer.merge_table import MergeTable, Ranks
from ray_bpe.tokenizer.words import MISSING, Alphabet, Merges, spell_word

_LEFT_OUT = -1


class Merger(NamedTuple):
    """A byte without a token is left out or becomes the unknown token, as in Hugging Face."""

    of_byte: Int32s  # as in `Alphabet`, but byte b without a token is MISSING - b
    of_character: Int32s
    unknown_id: int  # or _LEFT_OUT
    lost: MutBytes  # by byte: 1 once it was met and had no token; empty if all bytes have one
    ranks: Ranks

    @staticmethod
    def of(alphabet: Alphabet, merges: Merges, unknown_id: int | None = None) -> "Merger":
        is_missing = alphabet.of_byte == MISSING
        return Merger(
            alphabet.of_byte - is_missing * np.arange(256, dtype=np.int32),
            alphabet.of_character,
            _LEFT_OUT if unknown_id is None else unknown_id,
            np.zeros(256 * is_missing.any(), np.uint8),
            MergeTable(merges).ranks,
        )


@inline
def spell_pretoken(
    merger: Merger, data: Bytes, start: int, end: int, symbols: MutInt32s, count: int
) -> int:
    """Append the symbols that a pretoken starts as, and return the new count."""
    spelled = spell_word(merger.of_byte, merger.of_character, data, start, end, symbols, count)
    if not len(merger.lost):
        return spelled
    for i in range(count, spelled):
        symbol = signed(symbols[unsigned(i)])
        if symbol <= MISSING:
            merger.lost[MISSING - symbol], symbol = 1, merger.unknown_id
        symbols[unsigned(count)] = symbol
        count += symbol != _LEFT_OUT
    return count
