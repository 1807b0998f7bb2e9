"""`model.json`, our own format: the one file that holds everything in a model."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ray_bpe.formats.export import Export, batches, joined
from ray_bpe.formats.found import Found, Given
from ray_bpe.formats.table import FORMATS
from ray_bpe.formats.vocabulary import spell_all, unspell
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.runtime.memory import release_unused_memory
from ray_bpe.settings.sentencepiece import SentencePiece
from ray_bpe.settings.vocabulary import Normalize, Unit
from ray_bpe.storage import versioned
from ray_bpe.tokenizer.model import Conventions, Model, TokenFlag
from ray_bpe.tokenizer.packed import PackedMerges, as_rows

(FILE_NAME,) = FORMATS["ray-bpe"].files
VERSION = 3

_Number = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_ROWS = list[tuple[_Number, _Number, _Number, _Number]]
_BATCH_BYTES = 1 << 18


class _Version(msgspec.Struct):
    version: int


class _Vocabulary(msgspec.Struct):
    unit: Unit
    whole_words: bool
    specials: dict[str, int]
    tokens: list[str]
    merges: msgspec.Raw

    def model(self, recipe: Recipe, **more: Any) -> Model:
        release_unused_memory(len(spellings := self.tokens))
        spellings.reverse()  # so that each can go as soon as it has served
        tokens = tuple(unspell(spellings.pop()) for _ in range(len(spellings)))
        numbers = chain.from_iterable(_rows_in(bytes(self.merges)))
        merges = PackedMerges(np.fromiter(numbers, np.int64).reshape(-1, 4))
        return Model(tokens, merges, self.specials, recipe, self.unit, self.whole_words, **more)


class _Version1(_Vocabulary):
    pattern: str | None


class _Version2(_Vocabulary):
    normalize: Normalize | None
    steps: tuple[str, ...]
    added: dict[str, int]
    flags: dict[str, tuple[TokenFlag, ...]]
    unknown_id: int | None
    conventions: Conventions


class _Version3(_Version2):
    prefix_space: Literal["first", "always"] | None = None
    sentencepiece: SentencePiece | None = None
    byte_ids: tuple[int, ...] = ()
    unused_ids: tuple[int, ...] = ()
    scores: tuple[float, ...] = ()


def render(export: Export) -> dict[str, bytes]:
    model, recipe = export.model, export.model.recipe
    head = {
        "preset": recipe.preset,  # for people: the steps decide
        "normalize": recipe.normalize,
        "steps": recipe.steps,
        "unit": model.unit,
        "whole_words": model.whole_words,
        "specials": export.specials,
        "added": {entry.content: entry.id for entry in export.entries if not entry.special},
        "flags": dict(sorted(model.flags.items())),
        "unknown_id": model.unknown_id,
        "conventions": msgspec.to_builtins(model.conventions, order="deterministic"),
    }
    newer = {
        "prefix_space": recipe.prefix_space,
        "sentencepiece": msgspec.to_builtins(recipe.sentencepiece),
        "byte_ids": model.byte_ids,
        "unused_ids": model.unused_ids,
        "scores": model.scores,
    }
    # Earlier releases can open whatever has version 2.
    version, head = (
        (VERSION, head | newer) if recipe.sentencepiece or recipe.prefix_space else (2, head)
    )
    opening = versioned.dump("model", version, head).removesuffix(b"\n}\n")
    # One line a token, and one a merge, where the formatter would give each number a line.
    tokens = (msgspec.json.encode(spell_all(some)) for some in batches(model.tokens))
    tokens = (msgspec.json.format(some, indent=2)[4:-2] for some in tokens)
    merges = (msgspec.json.encode(some.tolist()) for some in batches(as_rows(model.merges)))
    merges = (some[1:-1].replace(b"],[", b"],\n  [") for some in merges)
    lists = _list_of(b"tokens", tokens), _list_of(b"merges", merges)
    return {FILE_NAME: joined([opening], *lists, [b"\n}\n"])}


def _list_of(key: bytes, lines: Iterable[bytes]) -> Iterator[bytes]:
    yield b',\n "%b": [' % key
    before = b""
    for some in lines:
        yield before + b"\n  " + some
        before = b","
    yield b"\n ]" if before else b"]"


def _rows_in(data: bytes) -> Iterator[tuple[int, ...]]:
    """Parse a list of rows a batch at a time. Within it, "]," can only end a row."""
    start, opening = 0, b""
    while end := data.find(b"],", start + _BATCH_BYTES) + 1:
        yield from msgspec.json.decode(opening + data[start:end] + b"]", type=_ROWS)
        start, opening = end + 1, b"["
    yield from msgspec.json.decode(opening + data[start:], type=_ROWS)


def read(found: Found, given: Given) -> Model:
    data = found.text().encode()
    if versioned.parse("model", VERSION, data, _Version, found).version < 2:
        old = versioned.parse("model", VERSION, data, _Version1, found)
        return old.model(Recipe.from_version_1(old.pattern))
    new = versioned.parse("model", VERSION, data, _Version3, found)
    return new.model(
        Recipe(new.steps, new.normalize, new.sentencepiece, new.prefix_space),
        added=new.added,
        flags=new.flags,
        unknown_id=new.unknown_id,
        conventions=new.conventions,
        byte_ids=new.byte_ids,
        scores=new.scores,
        unused_ids=new.unused_ids,
    )
