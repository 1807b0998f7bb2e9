"""What a worker's actor runs: it counts, and then loads and holds a shard.

A shard's words are the pretokens in its ranges of hashes, summed over every count file.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ray_bpe.bpe.core.bounds import STORE_FRACTION, ShardBounds
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.counts.count_cache import CountRef
from ray_bpe.counts.files import NewFile
from ray_bpe.counts.sums import gathered, summed_words
from ray_bpe.counts.worker import CountWorker
from ray_bpe.errors import InputError, StorageError
from ray_bpe.kernels.buckets import MOST_BUCKETS, into_buckets
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.kernels.strings import Counts
from ray_bpe.logs import log, size_text
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.base import Shared
from ray_bpe.runtime.exchange import Exchange
from ray_bpe.runtime.memory import Allowance
from ray_bpe.storage.location import Location

_BYTES_A_SYMBOL_OF_ONE_WORD = 100
_ALWAYS_ALLOWED_BYTES = 1 << 20


def refusing_long_words(batches: Iterable[Counts], memory: int | None) -> Iterator[Counts]:
    """A word is merged whole, so it cannot be streamed. Only a given bound refuses one."""
    longest = max((memory or 0) // _BYTES_A_SYMBOL_OF_ONE_WORD, _ALWAYS_ALLOWED_BYTES)
    for counts in batches:
        if memory and (length := int(counts.strings.lengths().max(initial=0))) > longest:
            raise InputError(
                f"the corpus has a pretoken of {size_text(length)}, and --worker-memory "
                f"{size_text(memory)} allows {size_text(longest)}: break it into lines, or allow "
                f"{size_text(length * _BYTES_A_SYMBOL_OF_ONE_WORD)}; a checkpoint keeps the counts"
            )
        yield counts


class Inventory(NamedTuple):
    """What all shards load from."""

    exchanges: list[Exchange[CountRef]]  # a worker holds one shard of each
    ignored: Counts  # pretokens that no merge could change
    shard: type[Shard]


class ShardServer(CountWorker):
    """One actor counts and then merges, so that a small run does not read its counts back."""

    def __init__(self, pretokenizer: Pretokenizer, allowance: Allowance) -> None:
        self._limit, self._memory = allowance.memory, allowance.bytes_here()
        super().__init__(pretokenizer, allowance, STORE_FRACTION)
        self.shards: list[Shard] = []
        self._ranges: set[HashRange] = set()

    def load(self, inventory: Shared[Inventory], ranges: Sequence[HashRange]) -> None:
        """Hold just these ranges. Only new ones are read, unless some old one is not among them."""
        if not self._ranges.issubset(ranges):
            self.unload()
        exchanges, ignored, kind = inventory.get()
        new = [hashes for hashes in ranges if hashes not in self._ranges]
        # Shards divide the memory for tables in proportion to their counts.
        sizes = [1 + sum(ref.file.bytes for ref in exchange.inputs) for exchange in exchanges]
        loaded = []
        for exchange, size in zip(exchanges, sizes, strict=True):
            summed = partial(summed_words, self.cache, exchange.reads)
            words = (c for hashes in new for c in summed(hashes, self._room(), ignored))
            bounds = ShardBounds.within(self._memory * size // sum(sizes), self.cache.spill_store)
            loaded.append(kind(refusing_long_words(words, self._limit), bounds))
        try:
            for old, more in zip(self.shards, loaded, strict=False):
                old.absorb(more)
        except BaseException:
            self.unload()  # or another try would add some words twice
            raise
        self.shards, self._ranges = self.shards or loaded, set(ranges)

    def store_sums(self, folder: Location) -> list[list[CountRef]] | None:
        """Store each shard's words, which then load much faster than from the parts."""

        def stored(words: Counts) -> CountRef:
            (new := NewFile(into_buckets(words, MOST_BUCKETS))).write(folder)
            return CountRef(new.file, folder, None, ranges=sorted(self._ranges))

        try:
            return [[*map(stored, gathered(shard.words(), self._room()))] for shard in self.shards]
        except StorageError as error:
            log.info("Going on without stored sums: %s.", error)
            return None

    def unload(self) -> None:
        self.shards, self._ranges = [], set()

    def release_copies(self) -> None:
        """Call this once no other shard is still loading from this worker's cache."""
        self.cache.release_copies()

    def _room(self) -> int:
        """Return the memory for summing, of which there is less beside a shard."""
        return self.summing_bytes // (4 if self.shards else 1)
