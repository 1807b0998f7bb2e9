"""This module holds what a worker's actor runs: it counts, and then serves a shard."""

from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, NamedTuple

from ray_bpe.counts.shelf import Shelf, Shelved
from ray_bpe.counts.worker import CountWorker
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.kernels.strings import Counts
from ray_bpe.merging.loading import refusing_long_words, summed_words
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.base import P, R, Shared
from ray_bpe.runtime.memory import Allowance
from ray_bpe.storage.spool import Spool
from ray_bpe.training.bounds import KEEPER_FRACTION, ShardBounds
from ray_bpe.training.shard import Shard


class Inventory(NamedTuple):
    """What all shards load from."""

    files: list[list[Shelved]]  # a worker holds one shard of each list
    ignored: Counts  # pretokens that no merge could change
    shard: type[Shard] | None  # a method's own kind


class ShardServer:
    """Loads the pretokens in a range of hashes as shards, and passes calls on to those."""

    def __init__(self, shelf: Shelf, spool: Spool, allowance: Allowance) -> None:
        self.shelf, self._spool = shelf, spool
        self._limit, self._memory = allowance.memory, allowance.bytes_here()
        self._shards: list[Shard] = []

    def load(self, inventory: Shared[Inventory], hashes: HashRange) -> None:
        """Shards divide the memory for tables in proportion to their counts."""
        self.unload()
        lists, ignored, kind = inventory.get()
        sizes = [1 + sum(shelved.file.bytes for shelved in files) for files in lists]
        for files, size in zip(lists, sizes, strict=True):
            words = summed_words(
                self.shelf, files, hashes, ignored, max(self._memory // 2, 1 << 16)
            )
            if self._limit:
                words = refusing_long_words(words, self._limit)
            bounds = ShardBounds.within(self._memory * size // sum(sizes), self._spool)
            self._shards.append((kind or Shard)(words, bounds))

    def unload(self) -> None:
        self._shards = []

    def release_stored_files(self) -> None:
        """Call this once no other shard is still loading from this worker's shelf."""
        self.shelf.release_stored()

    def ask(
        self,
        numbers: Sequence[int],
        total: Callable[[Iterable[R]], R],
        method: Callable[Concatenate[Shard, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        replies = (method(self._shards[number], *args, **kwargs) for number in numbers)
        return next(replies) if len(numbers) == 1 else total(replies)


class CountingShard(CountWorker, ShardServer):
    """Both in one actor, with one shelf, so that a small run does not read its counts back."""

    def __init__(self, pretokenizer: Pretokenizer, allowance: Allowance) -> None:
        memory = allowance.bytes_here()
        spool = Spool(int(memory * KEEPER_FRACTION), allowance.scratch)
        shelf = Shelf(spool)
        CountWorker.__init__(self, pretokenizer, shelf, memory, allowance.record_limit)
        ShardServer.__init__(self, shelf, spool, allowance)
