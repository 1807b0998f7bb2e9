"""What `eval` asks of any tokenizer, and sums of its answers, which are the same for any splits.

A cut may fall within a document or a word, which both sides then count. So a `Usage` remembers its
first and last document, and adding two in the corpus's order takes off what was counted twice.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from ray_bpe.corpus.totals import Batch, Totals
from ray_bpe.jit import Bytes, Int32s, Int64s, MutInt64s, kernel
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import code_point_at
from ray_bpe.pretokenize.pieces import AddedToken
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.runtime.memory import release_unused_memory
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model, text_of
from ray_bpe.tokenizer.packed import packed
from ray_bpe.tokenizer.piece_decoder import with_bytes

_TOKENS_AT_A_TIME = 1 << 16
# Unicode's White_Space. Python's own idea of whitespace has four ASCII separators more.
_IS_SPACE = np.zeros(0x110000, np.uint8)
_IS_SPACE[[c for c in range(0x3001) if chr(c).isspace() and not 0x1C <= c <= 0x1F]] = 1


class Encoded(NamedTuple):
    """What a tokenizer made of some documents."""

    ids: Int32s
    offsets: Int64s  # of each document's ids
    round_trips: bool  # whether the ids decode to the text as the tokenizer prepared it
    changes_text: bool  # whether preparing it, by normalising or stripping, changed it


class _Edge(NamedTuple):
    """The document at one end of some text."""

    ids: Int32s  # those that it holds, each once
    in_word: bool  # whether the character at that end is no whitespace


@dataclass
class Usage:
    frequencies: Int64s  # by id: its uses
    document_frequencies: Int64s  # by id: the documents that hold it
    totals: Totals
    words: int = 0
    round_trips: bool = True
    changes_text: bool = False
    opening: _Edge | None = None  # None unless the first document began before this text
    closing: _Edge | None = None  # None if there is no text

    @staticmethod
    def empty(vocab_size: int) -> "Usage":
        return Usage(np.zeros(vocab_size, np.int64), np.zeros(vocab_size, np.int64), Totals())

    @staticmethod
    def of(batch: Batch, encoded: Encoded, vocab_size: int) -> "Usage":
        """The batch must have a document, and none that is empty."""
        (texts, continues, _), (ids, offsets, _, _) = batch, encoded
        usage = Usage.empty(vocab_size)
        last_seen = np.full(vocab_size, -1)
        _count_ids(ids, offsets, usage.frequencies, usage.document_frequencies, last_seen)
        usage.totals = Totals(bytes=texts.total_bytes, documents=texts.size - continues)
        usage.words = _count_words(*texts, _IS_SPACE)
        usage.round_trips, usage.changes_text = encoded.round_trips, encoded.changes_text
        first, last = _outer_characters(texts)
        if continues:
            usage.opening = _Edge(_distinct(ids[: offsets[1]]), not _IS_SPACE[ord(first)])
        usage.closing = _Edge(_distinct(ids[offsets[-2] :]), not _IS_SPACE[ord(last)])
        return usage

    def sparse(self) -> "SparseUsage":
        ids = np.flatnonzero(self.frequencies != 0)
        uses, documents = self.frequencies[ids], self.document_frequencies[ids]
        return SparseUsage(ids, replace(self, frequencies=uses, document_frequencies=documents))

    def __iadd__(self, later: "Usage") -> "Usage":
        """`later` must be of the text that comes next, or of another source."""
        self.frequencies += later.frequencies
        self.document_frequencies += later.document_frequencies
        both = Usage(
            self.frequencies,
            self.document_frequencies,
            self.totals + later.totals,
            self.words + later.words,
            self.round_trips and later.round_trips,
            self.changes_text or later.changes_text,
            self.opening if self.closing else later.opening,
            later.closing or self.closing,
        )
        if self.closing and later.opening:
            both.words -= self.closing.in_word and later.opening.in_word
            twice = np.intersect1d(self.closing.ids, later.opening.ids, assume_unique=True)
            both.document_frequencies[twice] -= 1
            # A side on which no document begins lies wholly within the one that they share.
            shared = _distinct(np.concatenate((self.closing.ids, later.opening.ids)))
            if both.opening and not self.totals.documents:
                both.opening = both.opening._replace(ids=shared)
            if both.closing and not later.totals.documents:
                both.closing = both.closing._replace(ids=shared)
        return both


class SparseUsage(NamedTuple):
    """A `Usage` to send or to keep, whose size follows its text and not the vocabulary."""

    ids: Int64s  # those that occur
    usage: Usage  # whose arrays have an item for each of those

    def dense(self, vocab_size: int) -> Usage:
        uses, documents = np.zeros((2, vocab_size), np.int64)
        uses[self.ids] = self.usage.frequencies
        documents[self.ids] = self.usage.document_frequencies
        return replace(self.usage, frequencies=uses, document_frequencies=documents)


def _distinct(ids: Int32s) -> Int32s:
    return np.flatnonzero(np.bincount(ids)).astype(np.int32)


def _outer_characters(texts: Strings) -> tuple[str, str]:
    data = texts.joined()
    first, last = (end.tobytes().decode(errors="ignore") for end in (data[:4], data[-4:]))
    return first[0], last[-1]


@kernel
def _count_ids(
    ids: Int32s, offsets: Int64s, uses: MutInt64s, documents: MutInt64s, last_seen: MutInt64s
) -> None:
    for document in range(len(offsets) - 1):
        for id in ids[offsets[document] : offsets[document + 1]]:
            uses[id] += 1
            documents[id] += last_seen[id] != document
            last_seen[id] = document


@kernel
def _count_words(data: Bytes, offsets: Int64s, is_space: Bytes) -> int:
    """Count the runs of characters that are not whitespace."""
    words = 0
    for document in range(len(offsets) - 1):
        position, after_space = offsets[document], 1
        while position < offsets[document + 1]:
            code, position = code_point_at(data, position)
            words += after_space > is_space[code]
            after_space = is_space[code]
    return words


class Vocabulary(NamedTuple):
    kind: str  # "BPE" for the tokenizers that we run ourselves
    tokens: Sequence[bytes]  # by id; b"" marks an id that is not in use
    specials: Collection[str]
    special_ids: Collection[int]  # no text is meant to give these
    unknown_id: int | None
    model: Model | None = None  # of a tokenizer that we run ourselves


class LoadedTokenizer(NamedTuple):
    """A tokenizer ready to encode. It finds no special tokens: they are taken out before."""

    encode: Callable[..., Encoded]  # of `Strings`, and with a recipe also whether they continue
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
        special_ids = model.ids_apart().intersection(model.specials.values())
        return Vocabulary("BPE", model.tokens, model.specials, special_ids, model.unknown_id, model)

    def start(self, cache_bytes: int) -> LoadedTokenizer:
        encoder = Encoder(self.model, match_specials=False, cache_bytes=cache_bytes)
        separator, tokens = encoder.pretokenizer.separator, packed(with_bytes(self.model))
        unspaced = separator.without_dummy_spaces()

        def encode(texts: Strings, continues: bool = False) -> Encoded:
            ids, offsets = encoder.encode_each(texts, continues)
            prepared = texts
            if separator.changes_text:
                prepared = separator.separate(texts, continues).strings
            round_trips = np.array_equal(tokens.concatenate(ids), prepared.joined())
            if unspaced:
                prepared = unspaced.separate(texts, continues).strings
            changes_text = not np.array_equal(prepared.joined(), texts.joined())
            return Encoded(ids, offsets, round_trips, changes_text)

        return LoadedTokenizer(encode, encoder.pretokenizer.recipe, separator.tokens)


def unreachable_ids(model: Model) -> list[int]:
    """List the tokens that no text can give, whatever the recipe lets through.

    Merges make a token within a word only if they make it from its own bytes alone.
    """
    release_unused_memory(len(model.tokens))
    named_ids, encoder, unreachable = (
        {*model.named.values(), *model.byte_ids},
        Encoder(model, warns=False),
        [],
    )
    for first in range(0, len(model.tokens), _TOKENS_AT_A_TIME):
        some = enumerate(model.tokens[first : first + _TOKENS_AT_A_TIME], first)
        tried = {}
        for i, token in some:
            if not token or i in named_ids:
                continue
            if not _fits_in_text(token):
                unreachable.append(i)
            # Unicode units spell only whole characters, and a whole word needs no merges.
            elif not model.whole_words and (model.unit == "byte" or text_of(token)):
                tried[i] = token
        found = encoder.merge(Strings.of(tried.values())).as_strings().to_list()
        results = zip(tried, found, strict=True)
        unreachable += (i for i, ids in results if ids != np.int32(i).tobytes())
    return sorted(unreachable)


def _fits_in_text(token: bytes) -> bool:
    """Tell whether valid UTF-8 can hold these bytes, by completing the characters at their ends."""
    rest = token.lstrip(bytes(range(0x80, 0xC0)))
    endings = (byte * count for count in range(4) for byte in (b"\x80", b"\xbf"))
    return len(token) - len(rest) <= 3 and any(text_of(rest + end) is not None for end in endings)
