"""A shard of sentences, on which superwords are learned.

Sentences seldom repeat, and applying tens of thousands of merges to each would take most of a run.
But no merge joins two bytes that stand side by side in no token. Divided at such places, sentences
become fragments much like pretokens. Those do repeat, so each is merged once.
"""

from collections.abc import Iterator

import numpy as np

from ray_bpe.bpe.core.chunk import Chunk, Packing
from ray_bpe.bpe.core.history import History
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.jit import Bytes
from ray_bpe.pretokenize.pair_scanner import PairScanner
from ray_bpe.pretokenize.pieces import TEXT
from ray_bpe.pretokenize.stages import NO_SPACE
from ray_bpe.tokenizer.cache import Cache
from ray_bpe.tokenizer.encode_kernels import Merger
from ray_bpe.tokenizer.merge_table import MergeTable
from ray_bpe.tokenizer.words import Alphabet, Merges


class SentenceShard(Shard):
    """Differs from a `Shard` only in how it first applies the merges."""

    def _chunks(self, history: History) -> Iterator[Chunk]:
        assert history.word_limit
        earlier, later = np.split(history.merges, [history.word_limit.earlier_merges])
        alphabet, superwords = history.alphabet, MergeTable(later)
        scanner = PairScanner(_divisible_pairs(alphabet, earlier))
        cache = Cache(Merger.of(alphabet, earlier), {}, self._bounds.fragment_table_bytes)
        for sentences, counts in self.words():
            fragments = scanner.scan(sentences, np.full(sentences.size, TEXT), NO_SPACE)
            words = cache.encode_divided(sentences, fragments)
            chunk = Chunk.of_words(words, counts, Packing.of(history))
            yield chunk.merged(superwords, chunk.packing) if len(later) else chunk


def _divisible_pairs(alphabet: Alphabet, merges: Merges) -> Bytes:
    """Return a table that has 1 at `a + 256 * b` if no merge joins the byte a to the byte b."""
    lefts, rights, results, _ = merges.T
    (present,) = np.nonzero(alphabet.of_byte >= 0)
    firsts = np.zeros(max(alphabet.of_byte.max(), merges[:, :3].max(initial=0)) + 1, np.int64)
    firsts[alphabet.of_byte[present]] = present
    lasts = firsts.copy()
    # An imported model may use a token before the merge that makes it, so order cannot be trusted.
    for edge_bytes, parts in (firsts, lefts), (lasts, rights):
        source = np.arange(len(edge_bytes))
        source[results] = parts
        while not np.array_equal(source, further := source[source]):
            source = further
        edge_bytes[:] = edge_bytes[source]
    table = np.ones(1 << 16, np.uint8)
    table[lasts[lefts] | firsts[rights] << 8] = 0
    return table
