"""Opening a tokenizer in any format. Names say which files it has, and in which format."""

import re
from collections.abc import Mapping, Sequence

import msgspec

from ray_bpe.errors import ConfigError, FormatError, MissingFileError
from ray_bpe.formats.added_tokens import Entry, made_special, with_entries
from ray_bpe.formats.dialects import are_alike
from ray_bpe.formats.folder import refuse_unfinished
from ray_bpe.formats.found import Found, Given, beside, errors_naming, read_text
from ray_bpe.formats.huggingface_folder import (
    check_model_type,
    is_edited,
    recipe_beside,
    with_prefix_space_of_class,
)
from ray_bpe.formats.table import FORMATS, Features, Format, format_named
from ray_bpe.kernels.strings import Strings
from ray_bpe.logs import log
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.pretokenize.syntax import compile_pattern
from ray_bpe.settings.vocabulary import RecipeOptions
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import TOKENIZER
from ray_bpe.tokenizer.model import Model

# In every format of two files, the second is named like the first.
_MERGES_NAME = re.compile(r"merges(|\..*\])\.txt")
_OPENING_BYTES = 4
_LISTS = {
    "vocab.txt": "name its tokenizer.json, which AutoTokenizer's save_pretrained writes",
    "tokenizer.vocab": "name its tokenizer.model",
}


def locate(location: Location, format: str | None) -> Found:
    found = _files_at(location, format)
    return found._replace(recipe=recipe_beside(found.file)) if found.format == "gpt2" else found


def _files_at(location: Location, format: str | None) -> Found:
    rows = list(FORMATS.values()) if format is None else [format_named(format)]
    info = location.info()
    if info is None:
        raise MissingFileError(f"there is no tokenizer at {location}: check the path")
    if info["type"] == "directory" or re.fullmatch(TOKENIZER.files, location.name):
        refuse_unfinished(location if info["type"] == "directory" else location.parent)
    file = _first_in(location, rows) if info["type"] == "directory" else location
    if any(row.merges_name for row in rows) and (parts := _MERGES_NAME.fullmatch(file.name)):
        file = beside(file, f"vocab{parts[1]}.json")
    row = rows[0] if format else _format_of(file)
    if row.merges_name is None:
        return Found(row.name, file)
    if parts := re.fullmatch(row.named, file.name):
        return Found(row.name, file, beside(file, parts.expand(row.merges_name)))
    if not row.files:
        raise FormatError(f"{file} does not name its unit: call it vocab.NAME[byte|unicode].json")
    if file.name.endswith(".json"):
        return Found(row.name, file, beside(file, row.merges_name))
    return Found(row.name, beside(file, row.files[0]), file)


def _first_in(folder: Location, rows: Sequence[Format]) -> Location:
    files = [file for file in folder.children() if not file.name.startswith(".")]
    names = {file.name for file in files}
    if len(rows) > 1 and {"model.json", "tokenizer.json"} <= names and is_edited(folder, names):
        return folder / "tokenizer.json"
    for row in rows:
        found = [file for file in files if re.fullmatch(row.named, file.name)]
        if len(found) > 1:
            several = ", ".join(file.name for file in found)
            raise FormatError(f"{folder} holds several tokenizers ({several}): name one file")
        if found:
            return found[0]
    if sizes := [str(file) for file in files if file.name.isdigit() and file.is_folder()]:
        raise MissingFileError(f"{folder} holds several sizes: name one of {', '.join(sizes)}")
    if len(rows) > 1 and (lists := names & _LISTS.keys()):
        return folder / min(lists)  # which is refused with its remedy
    wanted = "model.json, tokenizer.json or other" if len(rows) > 1 else rows[0].name
    raise MissingFileError(f"{folder} holds no {wanted} tokenizer file: check the path")


def _format_of(file: Location) -> Format:
    """Go by the name, and by the JSON's keys where the name fits several formats or none.

    A binary format may have any name, and shares `tokenizer.model` with Llama 3's ranks.
    """
    start = b"" if file.name.endswith(".json") else file.start_if_present(_OPENING_BYTES) or b""
    for row in FORMATS.values():
        if row.opening and re.match(row.opening, start):
            return row
    named = [row for row in FORMATS.values() if re.fullmatch(row.named, file.name)]
    if len(named) != 1 and file.name.endswith(".json"):
        with errors_naming(file):
            keys = set(msgspec.json.decode(read_text(file), type=dict[str, msgspec.Raw]))
        for row in named or FORMATS.values():
            if row.keys and keys.issuperset(row.keys):
                return row
    if named:
        return named[0]
    if file.name in _LISTS:
        raise FormatError(f"{file} only lists the tokens: {_LISTS[file.name]}")
    raise FormatError(
        f"{file} is not named like a tokenizer file: check the path, or run `ray-bpe convert` with "
        "--source-format"
    )


def read_model(
    location: Location,
    *,
    pattern: str | Recipe | None = None,
    specials: Sequence[str] | None = None,
    special_ids: Mapping[str, int] | None = None,
    format: str | None = None,
) -> Model:
    """Read a folder or one file.

    `pattern`, a regular expression or a recipe, is for the formats that store none; a file's own
    must agree with as much as it says. The given special tokens are added if the file lacks them.
    """
    recipe = pattern if isinstance(pattern, Recipe) else Recipe.of_pattern(pattern)
    for step in recipe.steps:
        compile_pattern(step)
    texts = [*(specials or ()), *(special_ids or ())]
    if isinstance(specials, str) or not all(texts):
        raise ConfigError("the special tokens must be a list of texts, none of them empty")
    Strings.of_texts(texts)  # refuses what UTF-8 cannot hold
    found = locate(location, format)
    model = _parse(found, Given(recipe, specials, special_ids or {}))
    with errors_naming(found):
        named = model.named
        lacking = ((t, i) for t, i in (special_ids or {}).items() if named.get(t) != i)
        model = with_entries(model, (Entry(id=i, content=text) for text, i in lacking))
        model = made_special(model, texts).with_specials(specials or ()).validate()
        for step in model.recipe.steps:
            _check_compiles(step)
    _check_agrees(found, model.recipe, recipe)
    if found.file.parent.real_url == location.real_url:
        check_model_type(location, model.recipe, f"to use the latter, name {found.file}")
    return model


def read_given(location: Location, given: RecipeOptions, format: str | None = None) -> Model:
    """Do as `read_model` does, with a user's settings."""
    recipe, specials, ids = Recipe.given_in(given), given.special_tokens, given.ids_of_specials
    return read_model(location, pattern=recipe, specials=specials, special_ids=ids, format=format)


def _parse(found: Found, given: Given) -> Model:
    row = FORMATS[found.format]
    if found.recipe:
        given = given._replace(recipe=found.recipe)
    elif not (given.recipe.steps or found.stores(Features.PATTERN)):
        found.text()  # a file of another kind needs no pattern, but its own message
        raise ConfigError(
            f"{found} stores no pattern: give it with --pattern or --regex, such as --pattern gpt2 "
            "for GPT-2's"
        )
    with errors_naming(found):
        model: Model = row.function("read")(found, given)
    if found.file.name in ("tokenizer.json", "vocab.json"):
        model = with_prefix_space_of_class(model, found.file)
    if given.specials is None and not model.specials and Features.SPECIALS not in row.features:
        log.warning("%s stores no special tokens: if it has any, give them with --special.", found)
    return model


def _check_compiles(step: str) -> None:
    try:
        compile_pattern(step)
    except ConfigError as error:
        raise FormatError(str(error)) from None


def _check_agrees(found: Found, stored: Recipe, given: Recipe) -> None:
    if given.steps and not (
        len(given.steps) == len(stored.steps) and all(map(are_alike, given.steps, stored.steps))
    ):
        has, wanted = (r.preset or r.pattern or list(r.steps) or None for r in (stored, given))
        raise ConfigError(
            f"{found} has the pattern {has!r}, not {wanted!r}: leave out --pattern, --regex and "
            "--step"
        )
    if given.normalize not in (None, stored.normalize):
        raise ConfigError(
            f"{found} has {stored.normalize or 'no normaliser'}, not {given.normalize}: leave out "
            "--normalize"
        )
    if given.prefix_space and not stored.prefix_space:
        raise ConfigError(f"{found} puts no space before text: leave out --add-prefix-space")
