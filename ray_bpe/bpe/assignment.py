"""How many shards merging takes, and which ranges of hashes each worker holds."""

import math
from collections.abc import Mapping, Sequence

from ray_bpe.counts.count_cache import CountRef
from ray_bpe.kernels.hash_range import ALL_HASHES, HashRange, gaps_between
from ray_bpe.runtime.base import R

# Shards send mostly the same fragments, so each costs some time whatever it holds. The best number
# grows about as the root of the words' bytes, in units of this.
_BYTES_FOR_ONE_SHARD = 500_000
_MOST_BYTES_A_SHARD = 40_000_000  # a round on more takes longer than its messages do
# The sum of P count files has about P to this power times the rows of one, as Heaps' law has it.
_GROWTH_OF_A_SUM = 0.7
_MEMORY_A_BYTE = 2  # within which a shard need not stream
_TAKERS_OF_A_LOST_SHARD = 4  # each must read from every file, and count all its pairs again
_NOT_WORTH_TAKING = 0.9  # a worker that holds this part of what the others will hold gets no more


def shards_wanted(files: Sequence[CountRef], cpus: int, memory: int | None) -> int:
    """Return the shards that pay for themselves in speed, or more if `memory` needs them."""
    size = sum(ref.file.size for ref in files) * max(len(files), 1) ** (_GROWTH_OF_A_SUM - 1)
    paying = max(math.sqrt(size / _BYTES_FOR_ONE_SHARD), size / _MOST_BYTES_A_SHARD)
    for_speed = min(math.ceil(paying), cpus)
    return max(for_speed, math.ceil(size * _MEMORY_A_BYTE / memory) if memory else 1, 1)


def fill_gaps(held: Mapping[R, Sequence[HashRange]]) -> dict[R, list[HashRange]]:
    """Give the ranges that no worker holds to those who hold least. No other range moves."""
    result = {worker: list(ranges) for worker, ranges in held.items()}
    gaps = gaps_between(hashes for ranges in held.values() for hashes in ranges)[::-1]
    sizes = {worker: sum(hashes.size for hashes in ranges) for worker, ranges in held.items()}
    missing = sum(gap.size for gap in gaps)
    lost_shards = math.ceil(missing * len(held) / ALL_HASHES.size)
    takers = sorted(sizes, key=sizes.__getitem__)[: _TAKERS_OF_A_LOST_SHARD * lost_shards]
    while takers:
        level = (missing + sum(map(sizes.__getitem__, takers))) / len(takers)
        if len(takers) == 1 or sizes[takers[-1]] < _NOT_WORTH_TAKING * level:
            break
        takers.pop()
    for worker in takers:
        room = missing if worker is takers[-1] else math.ceil(level) - sizes[worker]
        while gaps and room > 0:
            gap = gaps.pop()
            result[worker].append(taken := gap._replace(end=min(gap.end, gap.first + room)))
            gaps += [gap._replace(first=taken.end)] if taken != gap else []
            room -= taken.size
    return result
