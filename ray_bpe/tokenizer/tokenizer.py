"""`Tokenizer`, the public face of a model, which threads and forked processes may share.

The encoder is imported on first use, so that a job that only trains does not compile its kernels.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ray_bpe.errors import ConfigError, InputError
from ray_bpe.kernels.strings import Strings
from ray_bpe.limits import usable_cpus
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer.model import END_OF_TEXT, Merge, MergeRules, Model, model_of

if TYPE_CHECKING:
    from ray_bpe.tokenizer.encoder import Encoder
    from ray_bpe.tokenizer.piece_decoder import PieceDecoder

T = TypeVar("T")
Ids = Sequence[int] | NDArray[np.integer[Any]]
_BLOCK_CHARACTERS = 1 << 18
_USUAL_THREADS = 4  # more would mostly wait for the GIL
_entrance = threading.RLock()
_inside: set[int] = set()  # the threads within `no_fork`


class _NoFork:
    """A fork waits until no other thread is in this context, which must not be nested.

    A child has only the thread that forked. Any lock that another thread held stays held there for
    ever, be it an encoder's, Numba's or an import's, and a cache could be left half updated.
    """

    def __enter__(self) -> None:
        with _entrance:
            _inside.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        _inside.discard(threading.get_ident())


def _close_and_wait() -> None:
    _entrance.acquire()
    while _inside - {threading.get_ident()}:
        time.sleep(0.001)


no_fork = _NoFork()
os.register_at_fork(
    before=_close_and_wait, after_in_parent=_entrance.release, after_in_child=_entrance.release
)


def on_threads(
    encode: Callable[[list[str]], list[T]], texts: list[str], threads: int | None
) -> list[T]:
    """Encode small blocks of texts, so that one thread runs Python while others are in kernels.

    The calling thread is one of the `threads`, and takes each block that no other has begun. If it
    only waited for results, each would wake it to contend for the GIL.
    """
    if sum(map(len, texts)) <= _BLOCK_CHARACTERS:
        return encode(texts)
    blocks, helpers = _blocks_of(texts), (threads or min(usable_cpus(), _USUAL_THREADS)) - 1
    pool, jobs = ThreadPoolExecutor(max(helpers, 1)), {}
    try:
        with contextlib.suppress(RuntimeError):  # a pool takes no work once the main thread ends
            # Neighbours have words in common, which each cache must merge: so start far apart.
            for i in reversed(range(1, len(blocks) if helpers else 0)):
                jobs[i] = pool.submit(encode, blocks[i])
        unclaimed = (i for i in range(len(blocks)) if i not in jobs or jobs[i].cancel())
        own = {i: encode(blocks[i]) for i in unclaimed}
        return [row for i in range(len(blocks)) for row in own.get(i) or jobs[i].result()]
    finally:
        pool.shutdown(cancel_futures=True)


def _blocks_of(texts: list[str]) -> list[list[str]]:
    numbers = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum() // _BLOCK_CHARACTERS
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    return [texts[first:end] for first, end in pairwise([*firsts, len(texts)])]


def checked_ids(ids: Ids, tokens: Strings) -> NDArray[np.int32]:
    array = np.asarray(ids)
    if array.size == 0:
        return np.empty(0, np.int32)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise InputError(f"ids must be a flat list of integers below {tokens.size}")
    known = (array >= 0) & (array < tokens.size)
    if known.all():
        known = tokens.offsets[array] < tokens.offsets[1:][array]
    if not known.all():
        raise InputError(
            f"this tokenizer has no id {array[~known][0]} (its highest is "
            f"{tokens.size - 1}): check that it is the one that encoded the text"
        )
    return array.astype(np.int32)


class Tokenizer:
    """A tokenizer encodes and decodes. It never changes, and threads and processes may share it.

    Get one from `ray_bpe.train`, `ray_bpe.load` or `Tokenizer.from_merges`.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._has_pieces = model, bool(model.recipe.sentencepiece)
        self._encoders: dict[bool, Encoder] = {}  # by `specials_as_text`

    @staticmethod
    def from_merges(
        rules: MergeRules, end_token: str = END_OF_TEXT, *, pattern: str | None = "simple"
    ) -> "Tokenizer":
        """Make one from rules `(left id, right id) -> new id`, earliest first, over the bytes.

        The end token takes the last id. `pattern` is a preset's name or a regular expression, or
        None to merge over the whole text.
        """
        recipe = Recipe(() if pattern is None else steps_of(pattern))
        return Tokenizer(model_of(rules, recipe, end_token))

    @property
    def vocab_size(self) -> int:
        """One more than the highest id, special tokens included."""
        return len(self._model.tokens)

    @property
    def vocab(self) -> dict[bytes, int]:
        return {token: i for i, token in enumerate(self._model.tokens) if token}

    @property
    def merges(self) -> list[Merge]:
        """Each is `(left, right, result, count)`, and they are in order of rank."""
        return list(self._model.merges)

    @property
    def special_tokens(self) -> dict[str, int]:
        return dict(self._model.specials)

    @property
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are kept whole, and are not special."""
        return dict(self._model.added)

    @property
    def roles(self) -> dict[str, str]:
        """The token that has each role, such as `{"eos_token": "<|endoftext|>"}`."""
        return self._model.roles

    @property
    def chat_template(self) -> str | None:
        return self._model.conventions.chat_templates.get("default")

    @property
    def normalize(self) -> str | None:
        """The normal form that text is given first: `nfc`, `nfkc` or none."""
        return self._model.recipe.normalize

    @property
    def steps(self) -> tuple[str, ...]:
        """The regular expressions that divide text before merging, one after another."""
        return self._model.recipe.steps

    @property
    def pattern(self) -> str | None:
        """The regular expression of `steps`, if there is exactly one."""
        return self._model.pattern

    @property
    def unit(self) -> str:
        return self._model.unit

    def encode(
        self, text: str, *, specials_as_text: bool = False, add_special_tokens: bool = False
    ) -> list[int]:
        """Special tokens become their ids. For text that you do not trust, pass `specials_as_text`.

        Nothing is added unless `add_special_tokens` asks for the template, such as a BOS token.
        A model of SentencePiece's takes its control symbols as text in any case, as that does.
        """
        with no_fork:
            encoder = self._encoders.get(specials_as_text) or self._new_encoder(specials_as_text)
            ids = encoder.list_one(text)
        return self._in_template(ids) if add_special_tokens else ids

    def encode_batch(
        self,
        texts: Iterable[str],
        *,
        specials_as_text: bool = False,
        add_special_tokens: bool = False,
        threads: int | None = None,
    ) -> list[list[int]]:
        """Encode each text. A large batch uses `threads`: by default one for each CPU, up to 4."""
        rows = self._encode_each(texts, lambda e: e.list_each, specials_as_text, threads)
        return list(map(self._in_template, rows)) if add_special_tokens else rows

    def encode_batch_to_numpy(
        self,
        texts: Iterable[str],
        *,
        specials_as_text: bool = False,
        add_special_tokens: bool = False,
        threads: int | None = None,
    ) -> list[NDArray[np.int32]]:
        """Do as `encode_batch` does, with an array for each text. Threads gain more from that."""
        rows = self._encode_each(texts, lambda e: e.array_each, specials_as_text, threads)
        if not add_special_tokens:
            return rows
        slots = [i if i is None else np.array([i], np.int32) for i in self._model.template_ids()]
        return [np.concatenate([row if slot is None else slot for slot in slots]) for row in rows]

    def _encode_each(
        self,
        texts: Iterable[str],
        method: Callable[["Encoder"], Callable[[list[str]], list[T]]],
        specials_as_text: bool,
        threads: int | None,
    ) -> list[T]:
        if isinstance(texts, str):
            raise TypeError("encode_batch takes several texts: use encode for one")
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise ConfigError(f"threads is {threads!r}: use a whole number from 1 on")
        listed = list(texts)
        with no_fork:
            encoder = self._encoders.get(specials_as_text) or self._new_encoder(specials_as_text)
            return on_threads(method(encoder), listed, threads)

    def _in_template(self, ids: list[int]) -> list[int]:
        filled: list[int] = []
        for slot in self._model.template_ids():
            filled += ids if slot is None else [slot]
        return filled

    def decode(self, ids: Ids) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        data = self._of_pieces(ids, True) if self._has_pieces else self.decode_bytes(ids)
        return data.decode("utf-8", "replace")

    def decode_bytes(self, ids: Ids) -> bytes:
        if self._has_pieces:
            return self._of_pieces(ids, False)
        if type(ids) is list and ids:  # making an array would take longer than this
            try:
                found = itemgetter(*ids)(self._spellings)
                joined = b"".join(found if len(ids) > 1 else [found])
                if min(ids) >= 0:
                    return joined
            except (TypeError, IndexError):
                pass  # the checks below name the cause
        with no_fork:
            return self._tokens.concatenate(checked_ids(ids, self._tokens)).tobytes()

    def _of_pieces(self, ids: Ids, mends: bool) -> bytes:
        with no_fork:
            return b"".join(self._piece_decoder.decode([checked_ids(ids, self._tokens)], mends))

    @functools.cached_property
    def _piece_decoder(self) -> "PieceDecoder":
        from ray_bpe.tokenizer.piece_decoder import PieceDecoder

        return PieceDecoder(self._model)

    def _new_encoder(self, specials_as_text: bool) -> "Encoder":
        from ray_bpe.tokenizer.encoder import Encoder

        encoder = Encoder.of_texts(self._model, specials_as_text)
        return self._encoders.setdefault(specials_as_text, encoder)

    @functools.cached_property
    def _spellings(self) -> list[Any]:
        """An id that is not in use has None, which cannot be joined."""
        return [token or None for token in self._model.tokens]

    @functools.cached_property
    def _tokens(self) -> Strings:
        return Strings.of(self._model.tokens)

    def __reduce__(self) -> tuple[type["Tokenizer"], tuple[Model]]:
        return type(self), (self._model,)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.vocab_size} tokens>"
