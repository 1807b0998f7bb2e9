"""A tokenizer as `eval` sees it, whether it is ours or foreign."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ray_bpe.evaluation.usage import Encoded
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.pieces import AddedToken
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model, text_of


class Vocabulary(NamedTuple):
    kind: str  # "BPE" for the tokenizers that we run ourselves
    tokens: Sequence[bytes]  # by id; b"" marks an id that is not in use
    specials: Collection[str]
    special_ids: Collection[int]  # no text is meant to give these
    unknown_id: int | None
    model: Model | None = None  # of a tokenizer that we run ourselves


class LoadedTokenizer(NamedTuple):
    """A tokenizer ready to encode. It finds no special tokens: they are taken out before."""

    encode: Callable[[Strings], Encoded]
    # These say where a document may be cut. With no recipe, the tokenizer needs whole documents.
    recipe: Recipe | None = None
    added: Sequence[AddedToken] = ()


class AnyTokenizer(Protocol):
    """A tokenizer is pickled to reach the workers, and is started there."""

    def vocabulary(self) -> Vocabulary: ...

    def start(self, cache_bytes: int) -> LoadedTokenizer: ...


class OwnTokenizer(NamedTuple):
    model: Model

    def vocabulary(self) -> Vocabulary:
        model = self.model
        special_ids = set(model.specials.values()) - set(model.ordinary_tokens().values())
        return Vocabulary("BPE", model.tokens, model.specials, special_ids, model.unknown_id, model)

    def start(self, cache_bytes: int) -> LoadedTokenizer:
        encoder = Encoder(self.model, match_specials=False, cache_bytes=cache_bytes)
        separator, tokens = encoder.pretokenizer.separator, Strings.of(self.model.tokens)

        def encode(texts: Strings) -> Encoded:
            ids, offsets = encoder.encode_each(texts)
            prepared = separator.separate(texts).strings if separator.changes_text else texts
            round_trips = np.array_equal(tokens.concatenate(ids), prepared.joined())
            changes_text = not np.array_equal(prepared.joined(), texts.joined())
            return Encoded(ids, offsets, round_trips, changes_text)

        return LoadedTokenizer(encode, self.model.recipe, separator.tokens)


def unreachable_ids(model: Model) -> list[int]:
    """List the tokens that no text can give, whatever the recipe lets through.

    Merges make a token within a word only if they make it from its own bytes alone.
    """
    named_ids = set(model.named.values())
    ordinary = {t: i for t, i in model.ordinary_tokens().items() if i not in named_ids}
    possible = {token: i for token, i in ordinary.items() if _fits_in_text(token)}
    # Unicode units spell only whole characters, and a whole word needs no merges.
    tried = {t: i for t, i in possible.items() if model.unit == "byte" or text_of(t)}
    tried = {} if model.whole_words else tried
    found = Encoder(model, warns=False).merge(Strings.of(tried)).as_strings().to_list()
    results = zip(tried.values(), found, strict=True)
    unmade = (i for i, ids in results if ids != np.int32(i).tobytes())
    return sorted({*ordinary.values()} - {*possible.values()} | {*unmade})


def _fits_in_text(token: bytes) -> bool:
    """Tell whether valid UTF-8 can hold these bytes, by completing the characters at their ends."""
    rest = token.lstrip(bytes(range(0x80, 0xC0)))
    endings = (byte * count for count in range(4) for byte in (b"\x80", b"\xbf"))
    return len(token) - len(rest) <= 3 and any(text_of(rest + end) is not None for end in endings)
