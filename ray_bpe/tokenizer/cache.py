"""Remembers the ids of pretokens, so that each distinct one is merged only once."""

from collections.abc import Mapping

import numpy as np

from ray_bpe.jit import Int32s
from ray_bpe.kernels.intrinsics import SPARE_INT32S
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.pieces import NO_TOKEN, TEXT, Pieces
from ray_bpe.tokenizer.encode_kernels import (
    TILE_BYTES,
    TILE_PRETOKENS,
    Merger,
    Scratch,
    Text,
    encode_tiles,
)
from ray_bpe.tokenizer.slots import SLOT_BYTES, Table
from ray_bpe.tokenizer.words import Words


class Cache:
    """A cache serves one thread at a time. It grows, and when it is full starts again.

    The pretokens of `fixed` have the given ids, whatever the merges would make of them.
    """

    def __init__(self, merger: Merger, fixed: Mapping[bytes, int], most_bytes: int) -> None:
        self._merger, self._fixed = merger, fixed
        # Half of the memory is for slots. What lies beside them may double before it is checked.
        fewest_slots = _power_below(8 * (len(fixed) + TILE_PRETOKENS))
        self._most_slots = _power_below(max(most_bytes // 2 // SLOT_BYTES, fewest_slots))
        self._most_beside_slots = most_bytes // 4
        self._table = self._new_table(fewest_slots)
        self._most_beside_slots += self._table.bytes_beside_slots
        self._scratch = Scratch.of(TILE_BYTES)

    def encode(self, pieces: Pieces, pretokens: Strings, token_ids: Int32s) -> Words:
        """Return the ids of each piece. `token_ids` has the id of each of `Pieces.tokens`."""
        ids = np.empty(pieces.strings.total_bytes + SPARE_INT32S, np.int32)
        bounds, starts = pieces.strings.offsets, np.empty_like(pieces.strings.offsets)
        text = Text(*pretokens, bounds, pieces.tokens, token_ids, ids, starts)
        return Words(ids[: self.encode_into(text, pretokens.size)], starts)

    def encode_divided(self, texts: Strings, pretokens: Strings) -> Words:
        """Return the ids of each text, given the pretokens that cover them. Any may be empty."""
        filled = _without_empty(texts)
        kinds, tokens = np.full(filled.size, TEXT), np.full(filled.size, NO_TOKEN)
        pieces = Pieces(filled, kinds, tokens, texts.offsets)
        ids, starts = self.encode(pieces, _without_empty(pretokens), np.empty(0, np.int32))
        return Words(ids, starts[np.searchsorted(filled.offsets, texts.offsets)])

    def encode_into(self, text: Text, total: int) -> int:
        """Encode `total` pretokens, making room as the kernel asks. Return the number of ids."""
        merger, scratch, first, piece, count = self._merger, self._scratch, 0, 0, 0
        while True:
            first, piece, count = encode_tiles(
                self._table, merger, scratch, text, total, first, piece, count
            )
            if first == total:
                break
            size = max(text.offsets.item(first + 1) - text.offsets.item(first), TILE_BYTES)
            scratch = scratch if size <= scratch.size else Scratch.of(size)
            self._make_room(size)
        if scratch is not self._scratch:  # a huge pretoken may have taken more than is allowed
            self._make_room(TILE_BYTES)
        return count

    def _make_room(self, size: int) -> None:
        table = self._table
        has_slots = 2 * (table.entries + TILE_PRETOKENS) <= self._most_slots
        if not has_slots or table.bytes_beside_slots > self._most_beside_slots:
            table = self._new_table(table.slot_count)
        self._table = table.grown(TILE_PRETOKENS, size, self._most_slots)

    def _new_table(self, slot_count: int) -> Table:
        ids = np.fromiter(self._fixed.values(), np.int32, len(self._fixed))
        return Table.of(Strings.of(self._fixed), ids, slot_count)


def _without_empty(strings: Strings) -> Strings:
    return Strings(strings.data, strings.offsets[np.diff(strings.offsets, prepend=-1) > 0])


def _power_below(number: int) -> int:
    return 1 << number.bit_length() - 1
