"""What a whole folder means to `AutoTokenizer`, which no command may contradict.

transformers never looks at `model.json`, so that file counts only while Hugging Face's files beside
it say the same. And a class of tokenizer, which the settings name, can bring a recipe of its own.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.formats import huggingface, native
from ray_bpe.formats.export import Export
from ray_bpe.formats.folder import RUN_FILE, digest, read_run
from ray_bpe.formats.found import Found, Given, beside, errors_naming, read_text
from ray_bpe.formats.huggingface import CONFIG_NAME, TOKENIZER_NAME
from ray_bpe.formats.huggingface_config import is_listed, json_in, read_config
from ray_bpe.formats.huggingface_stages import Stage, read_conventions
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import OVERRIDING, TOKENIZER
from ray_bpe.tokenizer.model import END_OF_TEXT, Conventions, Model

_GPT2, _QWEN2 = Recipe(steps_of("gpt2")), Recipe(steps_of("qwen2"), "nfc")
_LIKE_ROBERTA = ("roberta", "bart")
# By the name of a class or of a `model_type`, as `_class_beside` gives it.
_RECIPES = {
    **dict.fromkeys(("gpt2", "gptneo", "gptj", "opt", "codegen", *_LIKE_ROBERTA), _GPT2),
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe"), _QWEN2),
    "gptneox": _GPT2._replace(normalize="nfc"),
}
# For these types of model, transformers 5 overrules both the class and `tokenizer.json`.
_IMPOSED = {
    "qwen2": _QWEN2,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Recipe(steps_of("qwen3.5"), "nfc")),
}


def is_edited(folder: Location, names: set[str]) -> bool:
    """Say whether `tokenizer.json` must be read in place of `model.json`. `names` are all there."""
    run = read_run(folder) if RUN_FILE in names else None
    ours = names & {native.FILE_NAME, TOKENIZER_NAME, CONFIG_NAME}
    changed = {n for n in ours if not run or digest((folder / n).read()) != run.files.get(n)}
    changed |= {n for n in names if re.fullmatch(f"{OVERRIDING}|{TOKENIZER.folders}", n)}
    if TOKENIZER_NAME in changed and native.FILE_NAME not in changed:
        return True
    if not changed or _agree(folder, has_config=CONFIG_NAME in names):
        return False
    if changed == {native.FILE_NAME}:
        raise FormatError(
            f"{folder / native.FILE_NAME} was edited, and transformers reads only the "
            f"{TOKENIZER_NAME} beside it, which was not: name one of the two files"
        )
    return True


def _agree(folder: Location, has_config: bool) -> bool:
    found = Found("ray-bpe", folder / native.FILE_NAME)
    with errors_naming(found):
        export = Export(model := native.read(found, Given(Recipe(), None, {})).validate())
    try:
        written = huggingface.render(export)[TOKENIZER_NAME].decode()
    except FormatError:
        return False
    is_added = model.recipe.prefix_space or model.recipe.sentencepiece
    if written != read_text(folder / TOKENIZER_NAME) or (
        _sets_prefix_space(found.file) and not is_added
    ):
        return False
    config, entries = read_config(found.file), huggingface.one_name_each(export)
    bare = replace(model, conventions=Conventions(template=model.conventions.template))
    says_the_same = config.applied_to(bare, with_template=False) == model
    return config.entries(entries) == entries and (says_the_same or not has_config)


def recipe_beside(vocabulary: Location) -> Recipe | None:
    """Return the recipe that `AutoTokenizer` would give a `vocab.json`, if we know it."""
    if is_listed(file := beside(vocabulary, TOKENIZER_NAME)):
        with suppress(FormatError, msgspec.DecodeError):
            return huggingface.recipe_in(file)
        return None
    return _RECIPES.get(_class_beside(vocabulary))


def specials_of_class(vocabulary: Location) -> Collection[str] | None:
    """Return the tokens that are special though no file says so, or None for an unknown class."""
    if (name := _class_beside(vocabulary)) in _LIKE_ROBERTA:
        return "<s>", "</s>", "<unk>", "<pad>", "<mask>"
    return (END_OF_TEXT, "<|padding|>") if name in _RECIPES else None


def with_template_of_class(model: Model, vocabulary: Location) -> Model:
    named = model.named
    if _class_beside(vocabulary) not in _LIKE_ROBERTA or not {"<s>", "</s>"} <= named.keys():
        return model
    stage = Stage("RobertaProcessing", cls=("<s>", named["<s>"]), sep=("</s>", named["</s>"]))
    return replace(model, conventions=read_conventions(stage, model))


def with_prefix_space_of_class(model: Model, vocabulary: Location) -> Model:
    """A class that builds its own recipe goes by the settings alone, and any other by the file."""
    recipe, is_set = model.recipe, _sets_prefix_space(vocabulary)
    is_rebuilt = _class_beside(vocabulary) in (*_RECIPES, "whisper")
    if recipe.sentencepiece or not (is_set or is_rebuilt):
        return model
    if vocabulary.name == TOKENIZER_NAME and not (is_rebuilt or recipe.prefix_space):
        raise ConfigError(
            f"{beside(vocabulary, CONFIG_NAME)} sets add_prefix_space and {TOKENIZER_NAME} does "
            "not, so transformers 4 adds a space and 5 does not: make the two agree"
        )
    return replace(model, recipe=recipe._replace(prefix_space="always" if is_set else None))


def _sets_prefix_space(vocabulary: Location) -> bool:
    return _setting(beside(vocabulary, CONFIG_NAME), "add_prefix_space") == "True"


def check_model_type(folder: Location, recipe: Recipe, remedy: str) -> None:
    """Refuse a recipe that `AutoTokenizer` would replace, in this folder."""
    model_type = _setting(folder / "config.json", "model_type")
    recipe = recipe._replace(prefix_space=None)
    if (imposed := _IMPOSED.get(model_type, recipe)) != recipe:
        raise ConfigError(
            f"{folder} has the config.json of a {model_type} model, for which transformers 5 uses "
            f"{imposed.description} and not this tokenizer's {recipe.description}: {remedy}"
        )


def _class_beside(file: Location) -> str:
    name = _setting(beside(file, CONFIG_NAME), "tokenizer_class")
    name = name or _setting(beside(file, "config.json"), "model_type")
    return re.sub("Tokenizer(Fast)?$|_", "", name).lower()


def _setting(file: Location, key: str) -> str:
    """A file of such a name may be anybody's."""
    with suppress(FormatError):
        return str(json_in(file, dict[str, Any]).get(key) or "")
    return ""
