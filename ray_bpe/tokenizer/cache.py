"""This module remembers the ids of pretokens, so that each distinct one is merged only once."""

import threading
from collections.abc import Mapping

import numpy as np

from ray_bpe.kernels.intrinsics import SPARE_INT32S
from ray_bpe.kernels.jit import Bytes, Int32s, Int64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.pieces import NO_TOKEN
from ray_bpe.tokenizer.merger import Merger
from ray_bpe.tokenizer.portions import PORTION_BYTES, PORTION_PRETOKENS, Scratch, encode_portions
from ray_bpe.tokenizer.slots import SLOT_BYTES, Table
from ray_bpe.tokenizer.words import Words


class Cache:
    """A cache serves the thread that holds its lock. It grows, and when it is full starts again.

    The pretokens of `fixed` have the given ids, whatever the merges would make of them.
    """

    def __init__(self, merger: Merger, fixed: Mapping[bytes, int], most_bytes: int) -> None:
        self.lock = threading.Lock()
        self._merger, self._fixed = merger, fixed
        # Half of the memory is for slots. What lies beside them may double before it is checked.
        fewest_slots = _power_below(8 * (len(fixed) + PORTION_PRETOKENS))
        self._most_slots = _power_below(max(most_bytes // 2 // SLOT_BYTES, fewest_slots))
        self._most_beside_slots = most_bytes // 4
        self._table = self._new_table(fewest_slots)
        self._most_beside_slots += self._table.bytes_beside_slots
        self._scratch = Scratch.of(PORTION_BYTES)

    def encode_divided(self, texts: Strings, pretokens: Strings) -> Words:
        """Return the ids of each text, given the pretokens that cover them. Any may be empty."""
        bounds, offsets = _distinct(texts.offsets), _distinct(pretokens.offsets)
        tokens = np.full(len(bounds) - 1, NO_TOKEN)
        ids, starts = self.encode(pretokens.data, offsets, bounds, tokens, np.empty(0, np.int32))
        return Words(ids, starts[np.searchsorted(bounds, texts.offsets)])

    def encode(
        self, data: Bytes, offsets: Int64s, bounds: Int64s, tokens: Int64s, token_ids: Int32s
    ) -> Words:
        """Return the ids of each piece, given the `offsets` of pretokens and `bounds` of pieces.

        None may be empty. `tokens` is `Pieces.tokens`, and `token_ids` has the id of each.
        """
        ids = np.empty(bounds.item(-1) - bounds.item(0) + SPARE_INT32S, np.int32)
        starts = np.empty(len(bounds), np.int64)
        scratch, first, piece, count = self._scratch, 0, 0, 0
        while True:
            first, piece, count = encode_portions(
                *(self._table, self._merger, scratch, data, offsets, bounds, tokens),
                *(token_ids, ids, starts, first, piece, count),
            )
            if first == len(offsets) - 1:
                break
            size = max(offsets.item(first + 1) - offsets.item(first), PORTION_BYTES)
            scratch = scratch if size <= scratch.size else Scratch.of(size)
            self._make_room(size)
        if scratch is not self._scratch:  # a huge pretoken may have taken more than is allowed
            self._make_room(PORTION_BYTES)
        return Words(ids[:count], starts)

    def _make_room(self, size: int) -> None:
        table = self._table
        has_slots = 2 * (table.entries + PORTION_PRETOKENS) <= self._most_slots
        if not has_slots or table.bytes_beside_slots > self._most_beside_slots:
            table = self._new_table(table.slot_count)
        self._table = table.grown(PORTION_PRETOKENS, size, self._most_slots)

    def _new_table(self, slot_count: int) -> Table:
        ids = np.fromiter(self._fixed.values(), np.int32, len(self._fixed))
        return Table.of(Strings.of(self._fixed), ids, slot_count)


def _distinct(offsets: Int64s) -> Int64s:
    return offsets[np.diff(offsets, prepend=-1) > 0]


def _power_below(number: int) -> int:
    return 1 << number.bit_length() - 1
