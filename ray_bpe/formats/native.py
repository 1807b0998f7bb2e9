"""`model.json`, our own format: the one file that holds everything in a model."""

from typing import Annotated, Any

import msgspec

from ray_bpe.formats.export import Export
from ray_bpe.formats.found import Found, Given
from ray_bpe.formats.table import FORMATS
from ray_bpe.formats.vocabulary import unspell
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.vocabulary import Normalize, Unit
from ray_bpe.storage import versioned
from ray_bpe.tokenizer.model import Conventions, Merge, Model, TokenFlag

(FILE_NAME,) = FORMATS["ray-bpe"].files
VERSION = 2

_Number = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Version(msgspec.Struct):
    version: int


class _Vocabulary(msgspec.Struct):
    unit: Unit
    whole_words: bool
    specials: dict[str, int]
    tokens: list[str]
    merges: list[tuple[_Number, _Number, _Number, _Number]]

    def model(self, recipe: Recipe, **more: Any) -> Model:
        tokens, merges = tuple(map(unspell, self.tokens)), tuple(map(Merge._make, self.merges))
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
        "tokens": export.spellings,
    }
    # One line a merge, where the formatter would give each number a line.
    rows = msgspec.json.encode(model.merges)[1:-1].replace(b"],[", b"],\n  [")
    merges = b"[\n  %b\n ]" % rows if rows else b"[]"
    opening = versioned.dump("model", VERSION, head).removesuffix(b"\n}\n")
    return {FILE_NAME: b'%b,\n "merges": %b\n}\n' % (opening, merges)}


def read(found: Found, given: Given) -> Model:
    data = found.text().encode()
    if versioned.parse("model", VERSION, data, _Version, found).version < 2:
        old = versioned.parse("model", VERSION, data, _Version1, found)
        return old.model(Recipe.from_version_1(old.pattern))
    new = versioned.parse("model", VERSION, data, _Version2, found)
    return new.model(
        Recipe(new.steps, new.normalize),
        added=new.added,
        flags=new.flags,
        unknown_id=new.unknown_id,
        conventions=new.conventions,
    )
