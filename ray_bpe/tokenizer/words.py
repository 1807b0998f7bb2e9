"""Words as sequences of 32-bit symbols, and the spelling of pretokens as words.

The encoder and the shards share this code. For the encoder, symbols are token ids.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_bpe.jit import Bytes, Int32s, Int64s, MutInt32s, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import signed, unsigned
from ray_bpe.kernels.pair_table import END
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import code_point_at

SYMBOL_BYTES = 4
MISSING = -2  # what a byte without a token is spelled as; only the encoder meets one

Merges = NDArray[np.int64]  # one row a merge, by rank: left, right, result, count
NO_MERGES = np.empty((0, 4), np.int64)


class Words(NamedTuple):
    symbols: Int32s
    offsets: Int64s  # word i is symbols[offsets[i]:offsets[i + 1]]

    @staticmethod
    def from_strings(strings: Strings) -> "Words":
        offsets = (strings.offsets - strings.offsets[0]) // SYMBOL_BYTES
        return Words(strings.joined().view(np.int32), offsets)

    def as_strings(self) -> Strings:
        return Strings(self.symbols.view(np.uint8), self.offsets * SYMBOL_BYTES)


class Alphabet(NamedTuple):
    """The symbols that words start as."""

    of_byte: Int32s
    of_character: Int32s  # by code point; one that is past the end, or -1, starts as its bytes

    @staticmethod
    def of(tokens: Mapping[bytes, int], characters: Mapping[int, int]) -> "Alphabet":
        of_character = np.full(max(characters, default=-1) + 1, -1, np.int32)
        of_character[list(characters)] = list(characters.values())
        of_byte = [tokens.get(bytes([byte]), MISSING) for byte in range(256)]
        return Alphabet(np.array(of_byte, np.int32), of_character)

    def spell(self, strings: Strings, *, ended: bool = False) -> Words:
        """With `ended`, END follows each word."""
        symbols = np.empty(strings.total_bytes + ended * strings.size, np.int32)
        offsets = np.empty(strings.size + 1, np.int64)
        _spell(strings, self, ended, symbols, offsets)
        return Words(symbols[: offsets[-1]], offsets)


@inline
def spell_word(
    alphabet: Alphabet, data: Bytes, position: int, end: int, symbols: MutInt32s, count: int
) -> int:
    """Append the symbols of `data[position:end]`, which may begin or end within a character."""
    of_byte, of_character = alphabet
    while position < end:
        byte = data[unsigned(position)]
        symbol, after = of_byte[byte], position + 1
        if len(of_character) and byte >= 0xC0 and after + (byte >= 0xE0) + (byte >= 0xF0) < end:
            code_point, character_end = code_point_at(data, position)
            if code_point < len(of_character) and of_character[code_point] >= 0:
                symbol, after = of_character[code_point], character_end
        symbols[unsigned(count)] = symbol
        count, position = count + 1, after
    return count


@kernel
def _spell(
    strings: Strings, alphabet: Alphabet, ended: bool, symbols: MutInt32s, offsets: MutInt64s
) -> None:
    data, bounds = strings
    count = offsets[0] = signed(0)
    for word in range(1, len(bounds)):
        count = spell_word(alphabet, data, bounds[word - 1], bounds[word], symbols, count)
        if ended:
            symbols[count] = END
            count += 1
        offsets[word] = count
