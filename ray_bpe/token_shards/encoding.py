"""The one place where text becomes the ids of token shards."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import InputError
from ray_bpe.formats.foreign import ForeignModel
from ray_bpe.jit import Int32s
from ray_bpe.kernels.strings import Strings, offsets_of
from ray_bpe.pretokenize.pieces import TEXT, Pieces
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.settings.inputs import OnInvalid
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.words import Words

Encode = Callable[[Pieces], Words]
# On the way to a shard, a token of a chat's assistant has this bit set in its id.
ASSISTANT_BIT = np.int32(-(1 << 31))


class ChatTemplate(NamedTuple):
    sources: dict[str, str]  # by name: "default", and perhaps "tool_use"
    tokens: dict[str, str]  # by role, such as "eos_token"
    first_token: str = ""  # to put before a conversation that does not begin with it
    date: str | None = None  # in ISO form, for a template that reads the clock


class ForeignEncoder(Encoder):
    """It leaves the text to the model's library, and any special tokens that end no document."""

    def __init__(self, model: ForeignModel, match_specials: bool) -> None:
        self._library = library = model.start(match_specials)
        own = (t for t in model.added_tokens() if t.special or not library.finds_specials)
        tokens = [token for token in own if match_specials]
        self.pretokenizer = Pretokenizer(model.recipe, tokens)
        self._token_ids = np.array([model.named[token.content] for token in tokens], np.int32)

    def encode_each(self, documents: Strings, continues: bool = False) -> Words:
        pieces = self.pretokenizer.separator.separate(documents)
        ids, offsets = self.encode_pieces(pieces)
        return Words(ids, offsets[pieces.strings.offsets.searchsorted(pieces.documents)])

    def encode_pieces(self, pieces: Pieces) -> Words:
        is_text = pieces.kinds == TEXT
        texts = pieces.strings.take(np.flatnonzero(is_text).astype(np.int32))
        of_texts, lengths = self._library.encode_each(texts), np.ones(len(is_text), np.int64)
        lengths[is_text] = np.diff(of_texts.offsets)
        ids, is_of_text = np.empty(lengths.sum(), np.int32), is_text.repeat(lengths)
        ids[is_of_text] = of_texts.symbols
        ids[~is_of_text] = self._token_ids[pieces.tokens[~is_text]]
        return Words(ids, offsets_of(lengths))


class CheckedEncoder:
    """A byte that has no token is bad text, and follows `on_invalid`.

    Such a byte first gets an id past the vocabulary, which marks it whatever the cache remembers.
    """

    def __init__(self, model: Model, match_specials: bool, cache_bytes: int) -> None:
        self._unknown_id, self._lacks_bytes = model.unknown_id, bool(model.missing_bytes())
        self._mark = len(model.tokens) if self._lacks_bytes else model.unknown_id
        self._with_unknown_id = functools.cache(
            lambda i: Encoder(
                replace(model, unknown_id=i),
                match_specials,
                warns=False,
                cache_bytes=cache_bytes if i == self._mark else cache_bytes // 8,
            )
        )
        self.marking = (
            ForeignEncoder(model, match_specials)
            if isinstance(model, ForeignModel)
            else self._with_unknown_id(self._mark)
        )

    def encode(self, origin: str, on_invalid: OnInvalid, totals: Totals, pieces: Pieces) -> Words:
        ids, offsets = words = self.marking.encode_pieces(pieces)
        if not self._lacks_bytes or not (lost := int((is_lost := ids == self._mark).sum())):
            return words
        byte = next(b for b in self.marking.lost_bytes() if b in pieces.strings.joined())
        problem = f"{origin} has the byte {byte:#04x}, for which the tokenizer has no token"
        if on_invalid == "error":
            raise InputError(
                f"{problem}: pass --on-invalid skip or replace, or extend it with train --from"
            )
        totals.first_problem = totals.first_problem or problem
        if on_invalid == "skip":  # as Hugging Face does, which merges across the gap
            totals.skipped_bytes += lost
            return self._with_unknown_id(None).encode_pieces(pieces)
        totals.replaced_bytes += lost
        lengths = np.where(is_lost, len(self._replacement), 1)
        ids = np.repeat(ids, lengths)
        ids[ids == self._mark] = np.tile(self._replacement, lost)
        return Words(ids, offsets_of(lengths)[offsets])

    @functools.cached_property
    def _replacement(self) -> Int32s:
        if self._unknown_id is None:
            return self._with_unknown_id(None).encode(Strings.of_text("\ufffd"))
        return np.array([self._unknown_id], np.int32)
