"""This module says how shards hold symbols: in two bytes each, until there are too many for that.

Most of the work is in the first rounds, whatever the size of the vocabulary. Two bytes halve the
memory of those, and let fragments of up to five symbols be short keys of a tally.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_bpe.kernels.pair_table import END
from ray_bpe.kernels.signatures import Array
from ray_bpe.kernels.strings import Strings
from ray_bpe.tokenizer.words import Words
from ray_bpe.training.history import History

Symbols = NDArray[Any]  # of a packing's type
NarrowSymbols = Annotated[NDArray[np.uint16], Array(np.uint16)]


class Packing(NamedTuple):
    type: Any
    width: int  # in bytes
    end: int  # it stands for END, whose low bits it is

    @staticmethod
    def of(history: History) -> "Packing":
        """It follows from the history alone, so the shards and the coordinator agree on it."""
        return NARROW if len(history.lengths) <= MOST_NARROW_SYMBOLS else WIDE

    def pack(self, words: Words) -> Strings:
        symbols = words.symbols.astype(self.type, copy=False)
        return Strings(symbols.view(np.uint8), words.offsets * self.width)

    def unpack(self, strings: Strings) -> Words:
        """The strings hold no END."""
        symbols = strings.joined().view(self.type).astype(np.int32, copy=False)
        return Words(symbols, (strings.offsets - strings.offsets[0]) // self.width)


NARROW, WIDE = Packing(np.uint16, 2, 0xFFFF), Packing(np.int32, 4, END)
MOST_NARROW_SYMBOLS = NARROW.end
