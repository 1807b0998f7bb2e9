"""The one place where text becomes the ids of token shards."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ray_bpe.corpus.files import File
from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import InputError
from ray_bpe.jit import Int32s
from ray_bpe.kernels.strings import Strings, offsets_of
from ray_bpe.pretokenize.pieces import Pieces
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
        self.marking = self._with_unknown_id(self._mark)

    def encode(self, file: File, on_invalid: OnInvalid, totals: Totals, pieces: Pieces) -> Words:
        ids, offsets = words = self.marking.encode_pieces(pieces)
        if not self._lacks_bytes or not (lost := int((is_lost := ids == self._mark).sum())):
            return words
        byte = next(b for b in self.marking.lost_bytes() if b in pieces.strings.joined())
        problem = f"{file.location} has the byte {byte:#04x}, for which the tokenizer has no token"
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
