"""Turns text into ids. Each distinct pretoken is merged once, and its ids are cached.

Each thread has its own cache and arrays. For a sentence, making the kernels' arrays would take
several times as long as running them. So they are made once, and a short text is copied in.

Making lists of ids must hold the GIL. All lists share one `int` object for each id, which is
quicker than making new ones and takes less memory. NumPy's `take` of objects would count each
reference three times. So a kernel gathers the objects' addresses, NumPy sees those as objects that
it does not own, and only `tolist` counts references. The objects outlive that view.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count, pairwise

import numpy as np

from ray_bpe.jit import Int32s, Int64s, MutInt64s, kernel
from ray_bpe.kernels.bits import STRIDE, unsigned
from ray_bpe.kernels.intrinsics import SPARE_INT32S, prefetch_address
from ray_bpe.kernels.strings import Strings, utf8_of
from ray_bpe.limits import usable_cpus
from ray_bpe.logs import log
from ray_bpe.pretokenize.pieces import NO_TOKEN, TEXT, Pieces, token_of
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.stages import SPARE_OFFSETS
from ray_bpe.tokenizer.cache import Cache
from ray_bpe.tokenizer.encode_kernels import Merger, Text
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.packed import as_rows
from ray_bpe.tokenizer.scored import PieceMerges, encoding_recipe
from ray_bpe.tokenizer.words import Alphabet, Words

SHORT_CHARACTERS = 1 << 16
_MOST_BYTES = 4 * SHORT_CHARACTERS
_KINDS, _TOKENS, _NO_IDS = np.array([TEXT]), np.array([NO_TOKEN]), np.empty(0, np.int32)
_FEW_IDS = 128  # up to here, new objects cost less than the view
_MAX_CACHE_BYTES = 256 << 20
_MOST_STATES = 8
_ADDING_A_STATE = threading.Lock()


class ThreadState:
    """Serves the thread that holds its lock. All ids must be below `vocab_size`."""

    def __init__(self, cache: Cache, vocab_size: int) -> None:
        self.lock, self.cache, self._vocab_size = threading.Lock(), cache, vocab_size
        data = np.zeros(_MOST_BYTES + STRIDE, np.uint8)
        offsets = np.empty(_MOST_BYTES + 1 + SPARE_OFFSETS, np.int64)
        ids = np.empty(_MOST_BYTES + SPARE_INT32S, np.int32)
        bounds, starts = np.zeros((2, 2), np.int64)
        self._text = Text(data, offsets, bounds, _TOKENS, _NO_IDS, ids, starts)
        # Python writes through these in a fraction of NumPy's time.
        self._data_view, self._bounds_view = data.data, bounds.data

    def encode_short(self, piece: bytes, scan_into: Callable[..., int]) -> list[int]:
        """Return the ids of one piece of text, from one to SHORT_CHARACTERS characters long."""
        text = self._text
        self._bounds_view[1] = size = len(piece)
        self._data_view[:size] = piece
        total = scan_into(text.data, text.bounds, _KINDS, text.offsets) - 1
        return self.list_of(text.ids[: self.cache.encode_into(text, total)])

    def list_of(self, ids: Int32s) -> list[int]:
        listed: list[int] = (ids if len(ids) <= _FEW_IDS else self._objects(ids)).tolist()
        return listed

    def lists_of(self, ids: Int32s, offsets: Int64s) -> list[list[int]]:
        objects = self._objects(ids)
        return [objects[start:end].tolist() for start, end in pairwise(offsets.tolist())]

    def _objects(self, ids: Int32s) -> np.ndarray:
        chosen = np.empty(len(ids), np.int64)
        _gather(self._addresses, ids, chosen)
        return np.ndarray(len(ids), object, chosen)

    @functools.cached_property
    def _addresses(self) -> Int64s:
        """If threads shared these `int`s, their reference counts would bounce between cores."""
        self._kept_alive = tuple(range(self._vocab_size))
        return np.fromiter(map(id, self._kept_alive), np.int64, self._vocab_size)


@kernel
def _gather(addresses: Int64s, ids: Int32s, chosen: MutInt64s) -> None:
    last = unsigned(len(addresses) - 1)  # not even a wrong id may give a wrong address
    for i in range(len(ids)):
        chosen[i] = addresses[min(unsigned(ids[i]), last)]
    for i in range(len(ids)):
        prefetch_address(chosen[i])  # for its reference count


class Encoder:
    """Threads may share an encoder. Without `match_specials`, special tokens are plain text.

    Threads that encode at the same time each use a cache of about `cache_bytes`.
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
        self.pretokenizer = Pretokenizer(encoding_recipe(model), tokens)
        self._token_ids = np.array([named[token.content] for token in tokens], np.int32)
        self._of_pieces = pieces = PieceMerges.of(model) if model.recipe.sentencepiece else None
        if pieces:
            self._merger = Merger.of(pieces.alphabet, pieces.merges, ranks=pieces.ranks)
            # Hugging Face looks a whole word up among all its names.
            ordinary |= {token_of(model.tokens[i].decode()): i for i in model.ids_apart()}
        else:
            alphabet = Alphabet.of(ordinary, model.characters())
            self._merger = Merger.of(alphabet, as_rows(model.merges), model.unknown_id)
        self._unknown_id = model.unknown_id
        self._warns = warns and len(self._merger.lost) > 0
        self._reported = self._merger.lost.tobytes()  # no warning names a byte twice
        self._whole = ordinary if model.whole_words else {}
        self._cache_bytes = min(cache_bytes or 1 << 62, _MAX_CACHE_BYTES)
        self._vocab_size = len(model.tokens)
        self._states: list[ThreadState] = []
        self._most_states, self._turns = min(usable_cpus(), _MOST_STATES), count()

    @staticmethod
    def of_texts(model: Model, specials_as_text: bool, cache_bytes: int | None = None) -> "Encoder":
        """Return the one that does as the model's own library does with a text.

        SentencePiece never looks for its control symbols. And in a text, unlike in a corpus, a
        special token begins no new document, which would get a leading space.
        """
        options = model.recipe.sentencepiece
        matches = not (specials_as_text or (options and options.library == "sentencepiece"))
        if matches and model.recipe.prefix_space == "first":
            model = replace(model, specials={}, added=model.named)
        return Encoder(model, matches, cache_bytes=cache_bytes)

    def encode(self, documents: Strings, continues: bool = False) -> Int32s:
        """Return the ids of documents in valid UTF-8, end to end."""
        return self.encode_each(documents, continues)[0]

    def encode_each(self, documents: Strings, continues: bool = False) -> Words:
        """Return the ids of each document. With `continues`, the first follows a cut."""
        with (state := self._idle_state()).lock:
            return self._encode_each(state, documents, continues)

    def encode_pieces(self, pieces: Pieces) -> Words:
        """Return the ids of each piece that this encoder's own separator has made."""
        with (state := self._idle_state()).lock:
            return self._encode_pieces(state, pieces)

    def encode_pretokens(self, pieces: Pieces, pretokens: Strings) -> Words:
        """Do as `encode_pieces` does, with pieces that may be divided at any of their pretokens."""
        with (state := self._idle_state()).lock:
            return self._finished(state.cache.encode(pieces, pretokens, self._token_ids))

    def list_each(self, texts: Iterable[str]) -> list[list[int]]:
        """Return the ids of each text as a list."""
        with (state := self._idle_state()).lock:
            return state.lists_of(*self._encode_each(state, Strings.of_texts(texts), False))

    def array_each(self, texts: Iterable[str]) -> list[Int32s]:
        """Return the ids of each text as a part of one new array."""
        ids, offsets = self.encode_each(Strings.of_texts(texts))
        return [ids[start:end] for start, end in pairwise(offsets.tolist())]

    def list_one(self, text: str) -> list[int]:
        """The same as `list_each([text])[0]`, with less Python around the kernels."""
        scanner, separator = self.pretokenizer.mask_scanner, self.pretokenizer.separator
        with (state := self._idle_state()).lock:
            if not (scanner and len(text) <= SHORT_CHARACTERS and separator.leaves_whole(text)):
                pieces = separator.separate(Strings.of_text(text))
                return state.list_of(self._encode_pieces(state, pieces).symbols)
            ids = state.encode_short(utf8_of(text), scanner.scan_into)
        if self._warns:
            self._warn_of_lost_bytes()
        return ids

    def merge(self, pretokens: Strings) -> Words:
        """Apply the merges alone. A pretoken may begin or end within a character."""
        words = Cache(self._merger, {}, self._cache_bytes).encode_divided(pretokens, pretokens)
        return self._finished(words)

    def lost_bytes(self) -> list[int]:
        """List the bytes that were met so far, and that have no token."""
        return np.flatnonzero(self._merger.lost).tolist()

    def _encode_each(self, state: ThreadState, documents: Strings, continues: bool) -> Words:
        pieces = self.pretokenizer.separator.separate(documents, continues)
        ids, offsets = self._encode_pieces(state, pieces)
        return Words(ids, offsets[pieces.strings.offsets.searchsorted(pieces.documents)])

    def _encode_pieces(self, state: ThreadState, pieces: Pieces) -> Words:
        pretokens = self.pretokenizer.pretokenize_pieces(pieces)
        words = state.cache.encode(pieces, pretokens, self._token_ids)
        return self._finished(words)

    def _finished(self, words: Words) -> Words:
        if self._warns:
            self._warn_of_lost_bytes()
        return self._of_pieces.finished(words) if self._of_pieces else words

    def _idle_state(self) -> ThreadState:
        """If there is none and may be no more, the caller must wait for a busy one."""
        for state in self._states:
            if not state.lock.locked():
                return state
        with _ADDING_A_STATE:
            if len(self._states) >= self._most_states:
                return self._states[next(self._turns) % len(self._states)]
            cache = Cache(self._merger, self._whole, self._cache_bytes)
            self._states.append(state := ThreadState(cache, self._vocab_size))
            return state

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
