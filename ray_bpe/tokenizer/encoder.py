"""This module turns text into ids. It merges each distinct pretoken once, and caches the ids."""

import logging
from itertools import chain

import numpy as np

from ray_bpe.kernels.jit import Int32s, Int64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.limits import usable_cpus
from ray_bpe.pretokenize.pieces import Pieces
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.tokenizer.cache import Cache
from ray_bpe.tokenizer.merger import Merger
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.words import Alphabet, Words

log = logging.getLogger(__name__)

_MAX_CACHE_BYTES = 256 << 20
_MOST_CACHES = 8


class Encoder:
    """Threads may share an encoder. Without `match_specials`, special tokens are plain text.

    Threads that encode at the same time each use a cache of their own, of about `cache_bytes`.
    """

    def __init__(
        self,
        model: Model,
        match_specials: bool = True,
        warns: bool = True,
        cache_bytes: int | None = None,
    ) -> None:
        tokens = [token for token in model.added_tokens() if match_specials or not token.special]
        named, ordinary = model.named, model.ordinary_tokens()
        self.pretokenizer = Pretokenizer(model.recipe, tokens)
        self._token_ids = np.array([named[token.content] for token in tokens], np.int32)
        alphabet = Alphabet.of(ordinary, model.characters())
        merges = np.fromiter(chain.from_iterable(model.merges), np.int64).reshape(-1, 4)
        self._merger = Merger.of(alphabet, merges, model.unknown_id)
        self._unknown_id = model.unknown_id
        self._warns = warns and len(self._merger.lost) > 0
        self._reported = self._merger.lost.tobytes()  # no warning names a byte twice
        self._whole = ordinary if model.whole_words else {}
        self._cache_bytes = min(cache_bytes or 1 << 62, _MAX_CACHE_BYTES)
        self._most_caches = min(usable_cpus(), _MOST_CACHES)
        self._caches: list[Cache] = []

    def encode(self, documents: Strings) -> Int32s:
        """Return the ids of documents in valid UTF-8, end to end."""
        return self.encode_pieces(self.pretokenizer.separator.separate(documents)).symbols

    def encode_each(self, documents: Strings) -> tuple[Int32s, Int64s]:
        """Return also the offsets of each document's ids."""
        pieces = self.pretokenizer.separator.separate(documents)
        ids, offsets = self.encode_pieces(pieces)
        return ids, offsets[np.searchsorted(pieces.strings.offsets, pieces.documents)]

    def encode_pieces(self, pieces: Pieces) -> Words:
        """Return the ids of each piece that this encoder's own separator has made."""
        pretokens = self.pretokenizer.pretokenize_pieces(pieces)
        cache = self._idle_cache()
        with cache.lock:
            words = cache.encode(*pretokens, pieces.strings.offsets, pieces.tokens, self._token_ids)
        if self._warns:
            self._warn_of_lost_bytes()
        return words

    def merge(self, pretokens: Strings) -> Words:
        """Apply the merges alone. A pretoken may begin or end within a character."""
        cache = Cache(self._merger, {}, self._cache_bytes)
        words = cache.encode_divided(pretokens, pretokens)
        if self._warns:
            self._warn_of_lost_bytes()
        return words

    def _idle_cache(self) -> Cache:
        """If there is none and may be no more, the caller must wait for a busy one."""
        for cache in self._caches:
            if not cache.lock.locked():
                return cache
        if len(self._caches) < self._most_caches:
            self._caches.append(Cache(self._merger, self._whole, self._cache_bytes))
        return self._caches[-1]

    def _warn_of_lost_bytes(self) -> None:
        lost, reported = self._merger.lost.tobytes(), self._reported
        if lost == reported:
            return
        self._reported = lost
        for byte in range(256):
            if lost[byte] > reported[byte]:
                log.warning(
                    "This tokenizer has no token for the byte %#04x, which is %s here and from "
                    "now on. An extension with --from gives it one.",
                    *(byte, "left out" if self._unknown_id is None else "encoded as unknown"),
                )
