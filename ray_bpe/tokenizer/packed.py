"""A model's merges and tokens in arrays. Tuples of `int`s take six times the memory."""

import io
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ray_bpe.kernels.strings import Strings, offsets_of
from ray_bpe.tokenizer.model import Merge
from ray_bpe.tokenizer.words import Merges

_ROWS_AT_A_TIME = 1 << 12
_as_merge = partial(tuple.__new__, Merge)  # twice as quick as `Merge._make`


class PackedMerges(Sequence[Merge]):
    """It stands for a tuple of `Merge`s, and equals that. Nobody may change its rows."""

    def __init__(self, rows: Merges) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return tuple(map(_as_merge, zip(*self.rows[index].T.tolist(), strict=True)))
        return Merge._make(self.rows[index].tolist())

    def __iter__(self) -> Iterator[Merge]:
        starts = range(0, len(self), _ROWS_AT_A_TIME)
        return chain.from_iterable(self[i : i + _ROWS_AT_A_TIME] for i in starts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | PackedMerges) and np.array_equal(self.rows, as_rows(other))


def as_rows(merges: Sequence[Merge]) -> Merges:
    """The result may be the model's own array."""
    if isinstance(merges, PackedMerges):
        return merges.rows
    return np.fromiter(chain.from_iterable(merges), np.int64, 4 * len(merges)).reshape(-1, 4)


def packed(tokens: Sequence[bytes]) -> Strings:
    """Do as `Strings.of` does, without the 80 bytes that `bytes.join` takes for each item."""
    (data := io.BytesIO()).writelines(tokens)
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
    return Strings(np.frombuffer(data.getvalue(), np.uint8), offsets_of(lengths))
