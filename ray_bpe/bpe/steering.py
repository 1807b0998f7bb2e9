"""The veto of `--block` and `--only`: regular expressions that are searched for in each new token.

A token is judged by its whole characters. Byte merges build a character from its parts, so a token
that lies within one character passes if any character that holds those bytes would.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ray_bpe.pretokenize.syntax import compile_pattern
from ray_bpe.tokenizer.model import text_of

_FOLLOWING = range(0x80, 0xC0)
# What each byte of a character may be, for those that are long enough to have a token as a part.
_FORMS = [range(0xE0, 0xF0), *[_FOLLOWING] * 2], [range(0xF0, 0xF5), *[_FOLLOWING] * 3]
_compiled = functools.cache(compile_pattern)


@dataclass(frozen=True)
class Steering:
    block: tuple[str, ...]  # a token may match none of these
    only: tuple[str, ...]  # and must match one of these, if there are any

    def check(self) -> None:
        for pattern in (*self.block, *self.only):
            _compiled(pattern)

    def __call__(self, token: bytes) -> bool:
        """Say whether it is passed over."""
        text = token.decode(errors="ignore")
        return not (self.allows(text) if text else _allows_part(self, token))

    def allows(self, text: str) -> bool:
        return not _matches(self.block, text) and (not self.only or _matches(self.only, text))


def _matches(patterns: tuple[str, ...], text: str) -> bool:
    return any(_compiled(pattern).search(text) for pattern in patterns)


@functools.lru_cache(1 << 16)
def _allows_part(steering: Steering, part: bytes) -> bool:
    """The end of one character and the start of the next are judged as empty text."""
    characters = _characters_holding(part)
    return steering.allows(next(characters, "")) or any(map(steering.allows, characters))


def _characters_holding(part: bytes) -> Iterator[str]:
    for form in _FORMS:
        for start in range(len(form) - len(part) + 1):
            end = start + len(part)
            if all(byte in place for byte, place in zip(part, form[start:end], strict=True)):
                for data in product(*form[:start], *zip(part), *form[end:]):
                    yield from text_of(bytes(data)) or ""
