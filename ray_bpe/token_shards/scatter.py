"""The first pass to even shards: each document gets a side and a key, and goes into a part.

Its side follows from its text, so copies stay together, and other files move nothing. Its key
follows from its origin, which is its split and its number there, and from the epoch of that copy.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ray_bpe.jit import Int64s
from ray_bpe.kernels.arrow import number_array
from ray_bpe.kernels.hash_range import HASH_BITS
from ray_bpe.token_shards.documents import Run
from ray_bpe.token_shards.parts import KEY, KEY_BITS, Gathered, table_of

_BITS_OF_A_NUMBER = 40  # a document's, within its origin


class Order(NamedTuple):
    seed: int
    is_shuffled: bool
    validation: float  # the part of the documents that is held out
    id_type: str  # within parts

    def keys(self, purpose: object, values: Int64s) -> Int64s:
        """Return a random number for each value. This is SplitMix64's mixing function."""
        salt = hashlib.sha256(f"{self.seed} {purpose}".encode()).digest()[:8]
        mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed += np.uint64(int.from_bytes(salt, "little"))
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
        return (mixed >> np.uint64(64 - KEY_BITS)).astype(np.int64)


class Epochs(NamedTuple):
    """How often a source's documents are written."""

    whole: int = 1
    below: int = 0  # one whose hash for sampling is below this is written once more


def whole_documents(runs: Iterable[Run], check_length: Callable[[int], None]) -> Iterator[Run]:
    """Carry each open document over to the run that ends it."""
    begun, tokens = list[Any](), 0
    for ids, ends, kept, digests in runs:
        check_length(np.diff(ends, prepend=-tokens, append=len(ids)).max())
        if len(ends):
            yield Run(np.concatenate([*begun, ids[: ends[-1]]]), ends + tokens, kept, digests)
            begun, tokens, ids = [], 0, ids[ends[-1] :]
        begun.append(ids)
        tokens += len(ids)


def scatter(
    runs: Iterable[Run],
    order: Order,
    split: int,
    epochs: Epochs | None,
    gather: Callable[[bool], Gathered],
) -> None:
    """`gather` makes the place for a side, given whether that is held out.

    With no `epochs`, only the lengths of the documents to train on go there, by their hashes for
    sampling. No run may have an open document.
    """
    train, held_out, count = gather(False), gather(True), split << _BITS_OF_A_NUMBER
    for ids, ends, kept, digests in runs:
        origins, lengths = np.arange(count, count := count + len(ends)), np.diff(ends, prepend=0)
        is_kept, is_held_out = lengths > 0, np.zeros(len(ends), np.bool_)
        if order.validation:
            is_held_out = order.keys("side", digests) < order.validation * 2.0**KEY_BITS
        is_training, for_sampling = is_kept & ~is_held_out, order.keys("sample", origins)
        if epochs is None:
            no_ids = np.empty(0, np.int32)
            train.add(_where(table_of(for_sampling, origins, lengths, no_ids, None), is_training))
            continue
        ids = ids.astype(order.id_type, copy=False)
        table = table_of(order.keys(0, origins), origins, lengths, ids, kept)
        held_out.add(_where(table, is_kept & is_held_out))
        for epoch in range(epochs.whole + bool(epochs.below)):
            if epoch == epochs.whole:
                is_training &= for_sampling >> KEY_BITS - HASH_BITS < epochs.below
            if epoch:
                table = table.set_column(0, KEY, number_array(order.keys(epoch, origins)))
            train.add(_where(table, is_training))
    train.flush()
    held_out.flush()


def _where(table: Any, is_chosen: Any) -> Any:
    if not is_chosen.any():
        return table.slice(0, 0)
    return table if is_chosen.all() else table.take(number_array(np.flatnonzero(is_chosen)))
