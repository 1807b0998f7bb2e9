"""Opening the tokenizers that `eval` compares: with our encoder if it can, or else their own."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.evaluation.usage import (
    AnyTokenizer,
    Encoded,
    LoadedTokenizer,
    OwnTokenizer,
    Vocabulary,
)
from ray_bpe.formats.dialects import are_alike
from ray_bpe.formats.foreign import SPACE_MARK, ForeignModel, read_foreign
from ray_bpe.formats.found import Found
from ray_bpe.formats.reading import locate, read_model
from ray_bpe.formats.table import Features
from ray_bpe.kernels.strings import Strings
from ray_bpe.logs import log, plural
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.storage.location import Location


class ForeignTokenizer(NamedTuple):
    model: ForeignModel

    def vocabulary(self) -> Vocabulary:
        model = self.model
        special_ids = {i for i in (*model.specials.values(), model.unknown_id) if i is not None}
        return Vocabulary(model.kind, model.tokens, model.specials, special_ids, model.unknown_id)

    def start(self, cache_bytes: int) -> LoadedTokenizer:
        library = self.model.start()

        def encode(documents: Strings) -> Encoded:
            ids, offsets = library.encode_each(documents)
            round_trips, changes_text = True, False
            for data, (start, end) in zip(documents.to_list(), pairwise(offsets), strict=True):
                if (back := library.decode(ids[start:end].tolist())) != (text := data.decode()):
                    # Decoding undoes a normaliser's marks for spaces, and one that it put first.
                    normal = library.normalize(text).replace(SPACE_MARK, " ")
                    round_trips &= back in (normal, normal.removeprefix(" "))
                    changes_text = True
            return Encoded(ids, offsets, round_trips, changes_text)

        return LoadedTokenizer(encode)


def open_tokenizers(
    locations: Sequence[Location], recipes: Sequence[Recipe], specials: Sequence[str] | None
) -> list[AnyTokenizer]:
    """The recipes are for the formats that store none: one for them all, or one for each."""
    found = [locate(location, None) for location in locations]
    bare = [i for i, files in enumerate(found) if not files.stores(Features.PATTERN)]
    if len(recipes) not in (1, len(bare)):
        raise ConfigError(
            f"there are {len(recipes)} patterns for {plural(len(bare), 'tokenizer')} without one: "
            "give one for them all, or one for each in order"
        )
    tokenizers: list[AnyTokenizer] = []
    for i, (location, files) in enumerate(zip(locations, found, strict=True)):
        if i in bare:
            recipe = recipes[bare.index(i) % len(recipes)]
            tokenizers.append(OwnTokenizer(read_model(location, pattern=recipe, specials=specials)))
        else:
            tokenizers.append(_with_own_recipe(location, files, recipes))
    return tokenizers


def _with_own_recipe(location: Location, files: Found, recipes: Sequence[Recipe]) -> AnyTokenizer:
    try:
        model = read_model(location)
    except FormatError as refusal:
        return ForeignTokenizer(read_foreign(files, refusal))
    if len(recipes) == 1 and _differs(recipes[0], model.recipe):
        log.info("%s keeps its own recipe, %s.", location, model.recipe.description)
    return OwnTokenizer(model)


def _differs(given: Recipe, own: Recipe) -> bool:
    """What is not given makes no difference."""
    alike = len(given.steps) == len(own.steps) and all(map(are_alike, given.steps, own.steps))
    return bool(given.steps and not alike) or given.normalize not in (None, own.normalize)
