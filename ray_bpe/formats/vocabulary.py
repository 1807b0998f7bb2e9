"""Tokens and merges from the tables that tokenizer files hold.

Most files spell each byte as a visible character, as GPT-2 does: a space is `Ġ`.
"""

import codecs
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import AnyStr

import numpy as np

from ray_bpe.errors import FormatError
from ray_bpe.limits import MAX_VOCAB_SIZE
from ray_bpe.tokenizer.model import VISIBLE_BYTES, Merge, Model

_HIDDEN_BYTES = sorted(set(range(256)).difference(VISIBLE_BYTES))
_CHARACTERS = "".join(
    chr(256 + _HIDDEN_BYTES.index(byte) if byte in _HIDDEN_BYTES else byte) for byte in range(256)
)
_BYTES = {ord(character): byte for byte, character in enumerate(_CHARACTERS)}
# Hugging Face counts a vocabulary's entries to find the next free id, so it must see no gap. No
# text can encode to this name, which holds a space. Whisper has an empty token in such a place.
UNUSED = "<|unused %d|>"
is_unused = re.compile(r"(?:<\|unused \d+\|>)?").fullmatch


def spell(token: bytes) -> str:
    return codecs.charmap_decode(token, "strict", _CHARACTERS)[0]


def spell_all(tokens: Sequence[bytes]) -> list[str]:
    """Spell many tokens at once. No spelling holds a space, so spaces can mark the tokens' ends."""
    codes = np.array(list(_BYTES), "<u2")[np.frombuffer(b"".join(tokens), np.uint8)]
    ends = np.fromiter(map(len, tokens), np.int64, len(tokens)).cumsum()
    return np.insert(codes, ends, ord(" ")).tobytes().decode("utf-16-le").split(" ")[:-1]


def unspell(text: str) -> bytes:
    """Raise FormatError for a character that stands for no byte."""
    try:
        return codecs.charmap_encode(text, "strict", _BYTES)[0]
    except UnicodeEncodeError as error:
        raise FormatError(
            f"the token {text!r} is not in GPT-2's byte spelling: {text[error.start]!r} stands "
            "for no byte"
        ) from None


def tokens_by_id(entries: Collection[tuple[bytes, int]]) -> list[bytes]:
    """Ids that no entry has hold b"", like that of an empty token."""
    for token, i in entries:
        if not 0 <= i < MAX_VOCAB_SIZE:
            raise FormatError(f"the id of {token!r}, {i}, is not between 0 and {MAX_VOCAB_SIZE:,}")
    tokens = [b""] * (max((i for _, i in entries), default=-1) + 1)
    for token, i in entries:
        if tokens[i]:
            raise FormatError(f"the tokens {tokens[i]!r} and {token!r} have the same id, {i}")
        tokens[i] = token
    return tokens


def check_has_every_byte(model: Model) -> Model:
    """Refuse a missing byte, for the formats whose own libraries cannot do without one."""
    if missing := model.missing_bytes():
        raise FormatError(
            f"the vocabulary lacks the byte {missing[0][0]:#04x}, which text can hold"
        )
    return model


def is_two_tokens(token: AnyStr, tokens: Container[AnyStr]) -> bool:
    """If no merge makes such a token, its merges file was probably cut short."""
    return any(token[:at] in tokens and token[at:] in tokens for at in range(1, len(token)))


def spelled_tokens(
    vocabulary: Mapping[str, int], specials: Collection[str], unspell: Callable[[str], bytes]
) -> tuple[bytes, ...]:
    """A special token stands in `vocabulary` as its own text."""
    entries = [
        (s.encode() if s in specials else b"" if " " in s and is_unused(s) else unspell(s), i)
        for s, i in vocabulary.items()
    ]
    return tuple(tokens_by_id(entries))


def spelled_merges(
    vocabulary: Mapping[str, int], pairs: Iterable[Sequence[str]]
) -> tuple[Merge, ...]:
    """A pair listed twice has its last rank, as in the libraries that write these files."""
    merges: dict[Merge, None] = {}
    for pair in pairs:
        if len(pair) != 2:
            raise FormatError(f"the merge {' '.join(pair)[:80]!r} is not two tokens")
        left, right = pair
        try:
            merge = Merge(vocabulary[left], vocabulary[right], vocabulary[left + right], 0)
        except KeyError as error:
            raise FormatError(
                f"the merge of {left!r} and {right!r} needs {error}, which the vocabulary lacks"
            ) from None
        merges.pop(merge, None)
        merges[merge] = None
    return tuple(merges)
