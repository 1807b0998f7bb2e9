"""The settings that say how text is pretokenized, and what is learned."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from msgspec import Meta

from ray_bpe.errors import ConfigError
from ray_bpe.limits import MAX_VOCAB_SIZE
from ray_bpe.settings.fields import Group, Name, Positive, check_distinct, setting
from ray_bpe.settings.inputs import Source
from ray_bpe.settings.sentencepiece import parse_items

Preset = Literal[
    "gpt2", "cl100k", "o200k", "llama3", "qwen2", "nanochat", "simple",
    "deepseek3", "tekken", "qwen3.5", "kimi", "smollm2",
]  # fmt: skip
Normalize = Literal["nfc", "nfkc"]
Unit = Literal["byte", "unicode"]
InitialAlphabet = Literal["raw", "byte_level"]
TieBreak = Literal["smallest_pair_id", "largest_content"]
_Size = Annotated[int, Meta(ge=256, le=MAX_VOCAB_SIZE)]
_CountOrZero = Annotated[int, Meta(ge=0, le=MAX_VOCAB_SIZE)]
_Count = Annotated[int, Meta(ge=1, le=MAX_VOCAB_SIZE)]

# The settings of SuperBPE's paper. The text that this pattern skips, whole sentences, is kept too.
SUPERWORDS_REGEX = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"
MAX_WORDS = 4
TOKEN_LISTS = ("special_tokens", "special_token_ids", "added_tokens")
_WINDOW_STEPS = 100  # as in the paper on parity


class RecipeOptions(Group):
    """What decides the pretokens of a text, or completes a tokenizer's file that does not say."""

    pattern: Preset | None = setting(None, "One of {choices}.  [default: gpt2]", "PRESET")
    regex: Name | None = setting(None, "A pattern of your own.", "RE")
    steps: tuple[Name, ...] = setting(
        (), "A pattern or preset that divides the pieces of the step before it.", "RE", "--step"
    )
    normalize: Normalize | None = setting(None, "Give text this normal form first.")
    add_prefix_space: bool = setting(False, "Put a space before text that lacks one.")
    special_tokens: tuple[Name, ...] | None = setting(
        None, "A special token.  [default: <|endoftext|>]", "TOKEN", "--special"
    )
    special_token_ids: tuple[Name, ...] = setting(
        (), "A special token that the old file lacks, at its id.", "TOKEN=ID", "--special-id"
    )

    def check(self) -> None:
        check_distinct("special token", self.special_tokens or ())
        _check_lengths(self.special_tokens or ())
        parse_special_ids(self.special_token_ids)

    @property
    def ids_of_specials(self) -> dict[str, int]:
        return parse_special_ids(self.special_token_ids)


class TokenOptions(RecipeOptions):
    """The tokens that a new tokenizer has before any is learned. Counts depend on these too."""

    added_tokens: tuple[Name, ...] = setting(
        (), "A token that is kept whole, and not special.", "TOKEN", "--added"
    )
    bos_token: Name | None = setting(None, "The special token that begins a text.", "TOKEN")
    eos_token: Name | None = setting(None, "The special token that ends a text.", "TOKEN")
    pad_token: Name | None = setting(None, "The special token that pads a batch.", "TOKEN")
    from_tokenizer: Name | None = setting(
        None, "Extend this tokenizer, keeping its ids.", "TOKENIZER", "--from", is_url=True
    )
    like: Name | None = setting(
        None,
        "Take this tokenizer's recipe, special tokens, roles and templates.",
        "TOKENIZER",
        is_url=True,
    )
    sentencepiece: tuple[Name, ...] = setting(
        (), "Train SentencePiece's BPE: llama2, gemma, default, or an option.", "NAME|KEY=VALUE"
    )

    def check(self) -> None:
        parse_items(self.sentencepiece)
        check_distinct("added token", self.added_tokens)
        _check_lengths(self.roles.values())

    @property
    def roles(self) -> dict[str, str]:
        roles = {role: getattr(self, role) for role in ("bos_token", "eos_token", "pad_token")}
        return {role: token for role, token in roles.items() if token}


class EditOptions(TokenOptions):
    """What `convert` gives a tokenizer, with no corpus."""

    add_bos: bool = setting(False, "Have the template begin each text with the BOS token.")
    chat_template: Name | None = setting(None, "A Jinja file, for apply_chat_template.", "FILE")

    def check(self) -> None:
        if self.from_tokenizer or self.like:
            raise ConfigError("convert takes one tokenizer: drop from_tokenizer and like")


def _check_lengths(specials: Iterable[str]) -> None:
    for special in specials:
        if len(special.encode()) == 1:
            raise ValueError(
                f"the special token {special!r} is a single byte, which has an id already: use a "
                "longer one"
            )


def check_is_one_token(key: str, text: str) -> None:
    """Refuse what looks like several tokens. An item of a list is taken as it is."""
    if re.search(r"""[>\]](?:=\d+)?['"]?[,;\s]+['"]?[<\[]""", text):
        raise ConfigError(
            f"{key}: {text!r} would be one token: give each with its own flag, or as an item of a "
            "list in a config file, which may also hold this one token"
        )


def parse_special_ids(pairs: Iterable[str]) -> dict[str, int]:
    parts = [(pair, *pair.rpartition("=")[::2]) for pair in pairs]
    for pair, token, id in parts:
        if not (token and id.isdecimal() and len(id) < 19):
            raise ConfigError(f"{pair!r} is not TOKEN=ID: write it like '<|endoftext|>=199999'")
    check_distinct("special token", (token for _, token, _ in parts))
    return {token: int(id) for _, token, id in parts}


class LearnOptions(Group):
    """What is learned from the counts, and what the tokenizer has besides."""

    vocab_size: tuple[_Count, ...] = setting(
        (), "Bytes, merges and specials. Several go to OUTPUT/N/.", "N[,N...]", repeats=False
    )
    add: tuple[_Count, ...] = setting(
        (), "With --from: so many more tokens, in place of a size.", "N[,N...]", repeats=False
    )
    first_new_id: _Count | None = setting(
        None, "With --from: leave the ids below this one as they are.", "ID"
    )
    reserved: _CountOrZero = setting(0, "Spare special tokens, within the size.", "N")
    pad_to_multiple: _Count | None = setting(
        None, "Fill up with spare special tokens, past the size.", "N"
    )
    specials_first: bool = setting(False, "Give the special tokens the first ids.")
    add_bos: bool = setting(False, "Have the template begin each text with the BOS token.")
    chat_template: Name | None = setting(
        None, "A Jinja file, for apply_chat_template.", "FILE", is_url=True
    )
    unit: Unit | None = setting(None, "What words start as.  [default: byte]")
    primary_vocab_ratio: Annotated[float, Meta(ge=0, le=1)] | None = setting(
        None, "With Unicode units: the fraction that is learned before byte fallback.", "R"
    )
    tie_break: TieBreak = setting("smallest_pair_id", "Among equal counts.")
    initial_alphabet: InitialAlphabet | None = setting(None, "Order of byte ids.  [default: raw]")
    min_frequency: Annotated[int, Meta(ge=0, le=2**62)] = setting(
        1, "Stop when the best pair counts less.", "N"
    )
    max_token_length: Positive | None = setting(None, "Learn no longer token.", "BYTES")
    block: tuple[Name, ...] = setting((), "Learn no token in which this is found.", "REGEX")
    only: tuple[Name, ...] = setting((), "Learn only tokens in which this is found.", "REGEX")
    hot_pair_window_size: Annotated[int, Meta(ge=1, le=2**40)] | None = setting(
        None, "Leading pairs in a round. Never changes the result.", "K"
    )


class MethodOptions(Group):
    """Which method picks the merges."""

    superwords_after: _Size | None = setting(
        None, "Past so many bytes and merges, let merges cross spaces.", "N"
    )
    superwords_regex: Name | None = setting(
        None, "The pattern for superwords.  [default: SuperBPE's]", "RE"
    )
    max_words: _Count | None = setting(
        None, f"The most words in a superword.  [default: {MAX_WORDS}]", "N"
    )
    parity: bool = setting(False, "Give each merge to the source that is compressed least.")
    parity_after: _CountOrZero = setting(0, "With parity: ordinary merges first.", "N")
    # In a config file or from Python, a number gives the window's length in steps.
    parity_window: bool | Annotated[int, Meta(ge=1, le=1 << 20)] = setting(
        False, "With parity: pass over a source that got many recent merges."
    )

    def check(self) -> None:
        for key in ("superwords_regex", "max_words"):
            if getattr(self, key) and not self.superwords_after:
                raise ValueError(f"{key} is for superwords: set superwords_after too")
        for key in ("parity_after", "parity_window"):
            if getattr(self, key) and not self.parity:
                raise ValueError(f"{key} is for parity-aware training: set parity too")
        if self.parity and self.superwords_after:
            raise ValueError("parity cannot be used with superwords_after: keep one")

    @property
    def window_steps(self) -> int:
        return _WINDOW_STEPS if self.parity_window is True else int(self.parity_window)

    def check_languages(self, sources: Sequence[Source]) -> None:
        """With parity, all sources in use say in the same way how well they are compressed."""
        used = [source for source in sources if source.weight != 0]
        for source in used:
            keys = [key for key in ("parity_text", "parity_ratio") if getattr(source, key)]
            if keys and not self.parity:
                raise ValueError(f"the source {source.name!r} has {keys[0]}: set parity too")
            if self.parity and len(keys) != 1:
                raise ValueError(
                    f"with parity, the source {source.name!r} needs either parity_text or "
                    "parity_ratio: give it one of them"
                )
            if keys and not getattr(used[0], keys[0]):
                raise ValueError(
                    f"the source {source.name!r} has {keys[0]}, and {used[0].name!r} has not: "
                    "give every source parity_text, or every source parity_ratio"
                )
