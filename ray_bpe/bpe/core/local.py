"""This module runs shards in this process, for inventories that are already in memory."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Concatenate

import numpy as np

from ray_bpe.bpe.core.shard import Shard
from ray_bpe.kernels.strings import Counts
from ray_bpe.runtime.base import P, R


class LocalShards:
    """An inventory divided into shards of equal bytes, with a thread for each if several."""

    def __init__(self, inventory: Counts, count: int) -> None:
        offsets = inventory.strings.offsets
        inner = np.searchsorted(offsets, np.linspace(offsets[0], offsets[-1], count + 1)[1:-1])
        edges = [0, *inner.tolist(), inventory.strings.size]
        self.shards = [Shard([inventory.between(first, end)]) for first, end in pairwise(edges)]

    def reduce(
        self,
        total: Callable[[Iterable[R]], R],
        method: Callable[Concatenate[Shard, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        def call(shard: Shard) -> R:
            return method(shard, *args, **kwargs)

        if len(self.shards) == 1:
            return total(map(call, self.shards))
        with ThreadPoolExecutor(len(self.shards), "ray_bpe-shard") as pool:
            return total(pool.map(call, self.shards))
