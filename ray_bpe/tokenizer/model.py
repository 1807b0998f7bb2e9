"""What training produces: tokens by id, and merges by rank. The textbook's rules say the same.

A model also carries `Conventions`, the roles and templates of its tokens. Those change no ids of a
text. They are for the libraries that build a language model's input from the ids.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ray_bpe.errors import FormatError
from ray_bpe.limits import MAX_RECORD_BYTES, MAX_VOCAB_SIZE
from ray_bpe.pretokenize.pieces import BYTE_PIECES, AddedToken
from ray_bpe.pretokenize.pieces import END_OF_TEXT as END_OF_TEXT
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.vocabulary import InitialAlphabet, Unit

VISIBLE_BYTES = (*range(33, 127), *range(161, 173), *range(174, 256))
_TEXT_BYTES = (*range(0xC0), *range(0xC2, 0xF5))  # UTF-8 never holds the others

# The first four say how a special or added token is matched, as in Hugging Face's files. One that
# is `ordinary` is also a token that bytes and merges make, under the same id.
TokenFlag = Literal["single_word", "lstrip", "rstrip", "normalized", "ordinary"]
MATCHING_FLAGS: tuple[TokenFlag, ...] = ("single_word", "lstrip", "rstrip", "normalized")
MergeRules = Mapping[tuple[int, int], int]  # (left id, right id) -> new id, earliest first
FIRST_MERGE_ID = 256


class Slot(msgspec.Struct, frozen=True, omit_defaults=True):
    """One place in a template. It holds a token, or else the first or the second text."""

    token: str | None = None
    text: Literal["A", "B"] | None = None
    type_id: int = 0

    def __post_init__(self) -> None:
        if (self.token is None) == (self.text is None):
            raise ValueError("a slot holds either a token or a text")


class Template(msgspec.Struct, frozen=True):
    """The tokens that `add_special_tokens` puts around one text, and around a pair."""

    single: tuple[Slot, ...]
    pair: tuple[Slot, ...]

    @staticmethod
    def starting_with(token: str) -> "Template":
        single = Slot(token), Slot(text="A")
        return Template(single, (*single, Slot(token, type_id=1), Slot(text="B", type_id=1)))

    @property
    def tokens(self) -> list[str]:
        return [slot.token for slot in (*self.single, *self.pair) if slot.token is not None]


class Conventions(msgspec.Struct, frozen=True, omit_defaults=True):
    roles: dict[str, str] = {}  # such as "pad_token" to "<pad>"
    template: Template | None = None
    chat_templates: dict[str, str] = {}  # Jinja sources by name; a lone one is named "default"
    settings: dict[str, Any] = {}  # of `tokenizer_config.json`, such as model_max_length


class Merge(NamedTuple):
    left: int
    right: int
    result: int
    count: int  # type: ignore[assignment]  # 0 where the source file keeps no counts


@dataclass(frozen=True)
class Model:
    """A merge's rank is its index, and says nothing of its result's id."""

    tokens: tuple[bytes, ...]  # by id, special tokens included; b"" marks an id that is not in use
    merges: Sequence[Merge]  # a tuple, or `PackedMerges`
    specials: Mapping[str, int]  # several may share an id, which decodes as `tokens` has it
    recipe: Recipe
    unit: Unit = "byte"
    # Whether a pretoken that spells a token is that token, whatever the merges would make of it.
    # That is tiktoken's rule, and it matters only for a vocabulary that was edited after training.
    whole_words: bool = False
    added: Mapping[str, int] = field(default_factory=dict)  # kept whole, but not special
    flags: Mapping[str, tuple[TokenFlag, ...]] = field(default_factory=dict)  # of either kind
    unknown_id: int | None = None  # it stands for each byte that has no token
    conventions: Conventions = field(default_factory=Conventions)
    # These are of a model of pieces, whose recipe has `sentencepiece`. Its tokens are text, with a
    # space for `▁`. Without byte pieces, `unknown_id` stands for a whole run of other characters.
    byte_ids: tuple[int, ...] = ()  # by byte: the id of its piece, such as `<0x41>`, or -1
    scores: tuple[float, ...] = ()  # by id, and 0 past the end; merges that score alike rank alike
    unused_ids: tuple[int, ...] = ()  # merges make these pieces, which are then taken apart again

    @staticmethod
    def untrained(recipe: Recipe) -> "Model":
        return Model(byte_tokens("raw"), (), {}, recipe)

    @property
    def pattern(self) -> str | None:
        """The regular expression of a recipe that has exactly one step."""
        return self.recipe.pattern

    @property
    def named(self) -> dict[str, int]:
        """The ids of the tokens that are found by their text: the special and the added ones."""
        return {**self.specials, **self.added}

    @property
    def roles(self) -> dict[str, str]:
        """The roles, of which `<|endoftext|>` has that of `eos_token` unless another token does."""
        usual = {"eos_token": END_OF_TEXT} if END_OF_TEXT in self.specials else {}
        return usual | self.conventions.roles

    def added_tokens(self) -> list[AddedToken]:
        """Describe the tokens of `named`, in its order, as a `Pretokenizer` takes them."""
        return [
            AddedToken(
                text,
                text in self.specials,
                **{flag: flag in self.flags.get(text, ()) for flag in MATCHING_FLAGS},
            )
            for text in self.named
        ]

    def template_ids(self) -> list[int | None]:
        """Return the ids that `add_special_tokens` gives for one text, with None for the text."""
        template = self.conventions.template
        tokens = [slot.token for slot in template.single] if template else [None]
        return [None if t is None else self.added.get(t, self.specials.get(t)) for t in tokens]

    def all_scores(self) -> NDArray[np.float64]:
        return np.pad(np.array(self.scores, np.float64), (0, len(self.tokens) - len(self.scores)))

    def with_specials(self, specials: Iterable[str]) -> "Model":
        """Give the next ids to those of `specials` that the model lacks."""
        named = self.named
        new = [special for special in dict.fromkeys(specials) if special not in named]
        ids = {special: len(self.tokens) + i for i, special in enumerate(new)}
        tokens = (*self.tokens, *map(str.encode, new))
        return replace(self, tokens=tokens, specials={**self.specials, **ids})

    def ordinary_tokens(self) -> dict[bytes, int]:
        """Map each token that bytes and merges can make to its id, in id order."""
        apart = self.ids_apart()
        return {token: i for i, token in enumerate(self.tokens) if token and i not in apart}

    def ids_apart(self) -> set[int]:
        """Return the ids of the special and added tokens that are not ordinary ones too.

        Byte pieces are among them. All these stand in `tokens` as their names.
        """
        named = (i for text, i in self.named.items() if "ordinary" not in self.flags.get(text, ()))
        return {*named, *self.byte_ids} - {-1}

    def missing_bytes(self) -> list[bytes]:
        """List the bytes that text can hold and that have no token."""
        if self.recipe.sentencepiece:
            return []
        apart = self.ids_apart()
        present = {t[0] for i, t in enumerate(self.tokens) if len(t) == 1 and i not in apart}
        return [bytes([byte]) for byte in _TEXT_BYTES if byte not in present]

    def characters(self) -> dict[int, int]:
        """Map the code point of each character beyond ASCII that starts as one token to its id."""
        if self.unit == "byte":
            return {}
        merged = {merge.result for merge in self.merges}
        return {
            ord(text): i
            for token, i in self.ordinary_tokens().items()
            if len(token) > 1 and i not in merged and len(text := text_of(token) or "") == 1
        }

    def validate(self) -> "Model":
        """Check what encoding relies on, for a model that comes from outside."""
        self._validate_named()
        self._validate_pieces()
        ordinary, apart = self.ordinary_tokens(), self.ids_apart()
        for i, token in enumerate(self.tokens):
            if token and i not in apart and ordinary[token] != i:
                raise FormatError(f"the token {token!r} has two ids, {i} and {ordinary[token]}")
        usable = set(ordinary.values())
        for rank, (left, right, result, _) in enumerate(self.merges):
            if not usable.issuperset((left, right, result)):
                raise FormatError(f"merge {rank} uses an id that is no ordinary token")
            if self.tokens[left] + self.tokens[right] != self.tokens[result]:
                raise FormatError(f"merge {rank} does not spell its result, token {result}")
        return self

    def _validate_pieces(self) -> None:
        size, options = len(self.tokens), self.recipe.sentencepiece
        if not options:
            if self.byte_ids or self.scores or self.unused_ids:
                raise FormatError("it has scores or byte pieces, but not SentencePiece's recipe")
            return
        is_in_range = all(0 <= i < size for i in self.unused_ids) and len(self.scores) <= size
        if not is_in_range or None in map(text_of, self.tokens) or self.unit != "unicode":
            raise FormatError("its pieces are not all text, or have ids that it lacks")
        if len(self.byte_ids) != 256 * options.byte_fallback:
            raise FormatError("it needs byte pieces if it has byte_fallback, and else none")
        if not self.byte_ids and self.unknown_id is None:
            raise FormatError("it has neither byte pieces nor a piece for unknown text")
        for byte, i in enumerate(self.byte_ids):
            is_there = 0 <= i < size and self.tokens[i] == BYTE_PIECES[byte].encode()
            is_spare = i == -1 and (byte not in _TEXT_BYTES or bytes([byte]) in self.tokens)
            if not (is_there or is_spare):
                raise FormatError(f"it has byte_fallback, but no piece {BYTE_PIECES[byte]}")

    def _validate_named(self) -> None:
        named, apart = self.named, self.ids_apart()
        for text, i in named.items():
            is_there = text and 0 <= i < len(self.tokens) and self.tokens[i]
            if not is_there or (i in apart and named.get(text_of(self.tokens[i]) or "") != i):
                raise FormatError(f"the special token {text!r} is not the token with id {i}")
        if both := self.specials.keys() & self.added.keys():
            raise FormatError(f"the token {min(both)!r} is both special and not special")
        if self.unknown_id is not None and self.unknown_id not in range(len(self.tokens)):
            raise FormatError(f"the id for unknown bytes, {self.unknown_id}, is no token's")
        template = self.conventions.template
        for text in (*self.flags, *(template.tokens if template else ())):
            if text not in named:
                raise FormatError(f"{text!r} is used as a special or added token, but is neither")


def byte_tokens(alphabet: InitialAlphabet) -> tuple[bytes, ...]:
    """Return the 256 single bytes, in id order."""
    first = VISIBLE_BYTES if alphabet == "byte_level" else ()
    return tuple(bytes([byte]) for byte in dict.fromkeys((*first, *range(256))))


def text_of(token: bytes) -> str | None:
    """Return the token as text, unless it holds part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return None


def rules_of(model: Model) -> dict[tuple[int, int], int]:
    return {(left, right): result for left, right, result, _ in model.merges}


def merges_of(rules: MergeRules) -> list[Merge]:
    try:
        index = operator.index
        return [Merge(index(a), index(b), index(result), 0) for (a, b), result in rules.items()]
    except (AttributeError, TypeError, ValueError):
        raise FormatError(
            "merge rules map two ids to a new id: write them like {(105, 115): 256}"
        ) from None


def model_of(rules: MergeRules, recipe: Recipe, end_token: str) -> Model:
    """The end token takes the id after the highest."""
    if not end_token:
        raise FormatError("the end token is empty: name one, such as <|endoftext|>")
    merges = merges_of(rules)
    spelled = dict(enumerate(byte_tokens("raw")))
    total_bytes = 0
    for left, right, result, _ in merges:
        rule = f"the rule ({left}, {right}) -> {result}"
        if left not in spelled or right not in spelled:
            raise FormatError(f"{rule} uses an id that no earlier rule makes: check the order")
        if result in spelled or not 0 <= result < MAX_VOCAB_SIZE:
            raise FormatError(
                f"{rule} cannot make that id: use a free one from 256 to {MAX_VOCAB_SIZE - 1}"
            )
        # Each rule can double a length, so a few dozen could ask for all memory.
        total_bytes += len(spelled[left]) + len(spelled[right])
        if total_bytes > MAX_RECORD_BYTES:
            raise FormatError(
                f"with {rule} the tokens pass {MAX_RECORD_BYTES >> 20} MiB: use fewer rules"
            )
        spelled[result] = spelled[left] + spelled[right]
    tokens = tuple(spelled.get(i, b"") for i in range(max(spelled) + 1))
    return Model(tokens, tuple(merges), {}, recipe).with_specials([end_token])
