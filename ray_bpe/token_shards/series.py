"""Dividing a series of documents into even shards."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Int64s
from ray_bpe.kernels.hash_range import ALL_HASHES, HashRange
from ray_bpe.kernels.strings import offsets_of
from ray_bpe.token_shards.cutting import Cut, InOrder, Shuffled
from ray_bpe.token_shards.folder import Part
from ray_bpe.token_shards.layouts import Packing

_BUCKETS_A_SHARD = 64  # a shard reads one too many at each end
_MOST_BUCKETS = 1 << 19


class Series(NamedTuple):
    number: int
    split: str | None
    source: str | None
    name_ending: str
    parts: list[Part]  # in the order of the corpus
    packing: Packing

    def bounds(self) -> list[int]:
        """Return the token at which each shard begins, and their end."""
        total, most = sum(part.tokens for part in self.parts), self.packing.most_tokens
        if self.packing.cuts_documents:
            step = self.packing.row_tokens or 1
            rows = -(-total // step)
            count = -(-rows // max(most // step, 1))
            return [*range(0, total, -(-rows // count) * step), total]
        # The last document of a shard runs past its range, so room is left for that.
        longest = max(part.longest for part in self.parts)
        count = 1 if total <= most else -(-total // max(most - longest, most // 2, 1))
        return [total * i // count for i in range(count + 1)]

    def buckets(self) -> int:
        """A power of two, so that each is a whole number of hashes."""
        return min(_BUCKETS_A_SHARD << len(self.bounds()).bit_length(), _MOST_BUCKETS)


def cuts_of(
    series: Series, before_buckets: Int64s | None, fingerprint: str, schema: bytes
) -> Iterator[Cut]:
    """For a shuffle, give the tokens before each bucket of the hashes, and their total."""
    parts, bounds = series.parts, series.bounds()
    in_order = offsets_of(np.array([part.tokens for part in parts]))
    before = in_order if before_buckets is None else before_buckets
    bytes_a_token = sum(part.checksum.bytes for part in parts) / bounds[-1]
    digits, folder = max(5, len(str(len(bounds)))), f"{series.split}/" if series.split else ""
    for i, (start, stop) in enumerate(pairwise(bounds)):
        first, end = int(before.searchsorted(start, "right")) - 1, int(before.searchsorted(stop))
        documents: InOrder | Shuffled
        if before_buckets is None:
            documents = InOrder([(int(before[j]), parts[j]) for j in range(first, end)])
            tokens = stop - start
        else:
            step = ALL_HASHES.size // (len(before) - 1)
            documents = Shuffled(HashRange(first * step, end * step), int(before[first]))
            tokens = int(before[end] - before[first])
        yield Cut(
            name=f"{series.number}_{i:0{digits}}",
            shard=f"{folder}shard-{series.number:05}-{i:0{digits}}{series.name_ending}",
            source=series.source,
            split=series.split,
            fingerprint=fingerprint,
            tokens=range(start, stop),
            documents=documents,
            schema=schema,
            stored_bytes=int(tokens * bytes_a_token),
        )
