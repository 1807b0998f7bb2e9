"""Opening the tokenizers that `eval` compares: with our encoder if it can, or else their own."""

from collections.abc import Sequence

from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.evaluation.foreign import HuggingFaceTokenizer, SentencePieceTokenizer
from ray_bpe.evaluation.interface import AnyTokenizer, OwnTokenizer
from ray_bpe.formats.dialects import are_alike
from ray_bpe.formats.found import Found
from ray_bpe.formats.reading import locate, read_model
from ray_bpe.formats.table import Features
from ray_bpe.logs import log, plural
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.storage.location import Location


def open_tokenizers(
    locations: Sequence[Location], recipes: Sequence[Recipe], specials: Sequence[str] | None
) -> list[AnyTokenizer]:
    """The recipes are for the formats that store none: one for them all, or one for each."""
    found = [SentencePieceTokenizer.at(at) or locate(at, None) for at in locations]
    own = {i: files for i, files in enumerate(found) if isinstance(files, Found)}
    bare = [i for i, files in own.items() if not files.stores(Features.PATTERN)]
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
        elif isinstance(files, Found):
            tokenizers.append(_with_own_recipe(location, files, recipes))
        else:
            tokenizers.append(files)
    return tokenizers


def _with_own_recipe(location: Location, files: Found, recipes: Sequence[Recipe]) -> AnyTokenizer:
    try:
        model = read_model(location)
    except FormatError as refusal:
        if files.format != "huggingface":
            raise
        foreign = HuggingFaceTokenizer(str(files), files.text())
        try:
            kind = foreign.vocabulary().kind
        except (ConfigError, FormatError) as error:
            raise type(error)(f"{refusal}; {error}") from None
        log.info("%s is measured through its own library, as a %s.", files, kind)
        return foreign
    if len(recipes) == 1 and _differs(recipes[0], model.recipe):
        log.info("%s keeps its own recipe, %s.", location, model.recipe.description)
    return OwnTokenizer(model)


def _differs(given: Recipe, own: Recipe) -> bool:
    """What is not given makes no difference."""
    alike = len(given.steps) == len(own.steps) and all(map(are_alike, given.steps, own.steps))
    return bool(given.steps and not alike) or given.normalize not in (None, own.normalize)
