"""The files beside `tokenizer.json` that `AutoTokenizer` uses.

They hold the roles of the special tokens, the chat templates and a few settings.
"""

from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from ray_bpe.errors import MissingFileError, PassingStorageError, StorageError
from ray_bpe.formats.added_tokens import Entry, with_entries
from ray_bpe.formats.found import Found, beside, errors_naming, read_text
from ray_bpe.formats.table import FORMATS
from ray_bpe.logs import log
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import END_OF_TEXT, Conventions, Model

T = TypeVar("T")

_, FILE_NAME = FORMATS["huggingface"].files
_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "split_special_tokens")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_NO_LENGTH_LIMIT = 10**18  # transformers writes 10³⁰ to say that


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Token(msgspec.Struct):
    content: str


class _Config(msgspec.Struct):
    added_tokens_decoder: dict[int, Entry] = {}
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None

    @property
    def entries(self) -> list[Entry]:
        return [entry.at(i) for i, entry in sorted(self.added_tokens_decoder.items())]


def render(model: Model, entries: list[Entry]) -> bytes:
    conventions = model.conventions
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **dict(sorted((model.roles | conventions.settings).items())),
    }
    # Without this key, transformers would also read older files of special and added tokens.
    config["added_tokens_decoder"] = {
        entry.id: {key: getattr(entry, key) for key in Entry.__struct_fields__[1:]}
        for entry in entries
    }
    templates = [_NamedTemplate(*item) for item in sorted(conventions.chat_templates.items())]
    if templates:
        is_alone = list(conventions.chat_templates) == ["default"]
        config["chat_template"] = templates[0].template if is_alone else templates
    return msgspec.json.format(msgspec.json.encode(config)) + b"\n"


def stated_entries(found: Found) -> list[Entry]:
    """List the special and added tokens that the settings beside a vocabulary describe."""
    return _json(beside(found.file, FILE_NAME), _Config).entries


def with_conventions(model: Model, found: Found) -> Model:
    """Add what the files beside a vocabulary say, and any special token that only they name."""
    file = beside(found.file, FILE_NAME)
    config = _json(file, dict[str, Any])
    if "added_tokens_decoder" not in config:  # where it is, transformers ignores the older file
        config |= _json(beside(file, "special_tokens_map.json"), dict[str, Any])
    with errors_naming(file):
        roles = model.conventions.roles | {
            key: _content(value)
            for key, value in config.items()
            if key.endswith("_token") and value and isinstance(value, str | dict)
        }
        lists = {key: _contents(config[key]) for key in _TOKEN_LISTS if config.get(key)}
        typed = msgspec.convert(config, _Config, strict=False)
    _warn_of_unfollowed(file, config, model)
    templates = _chat_templates(file, typed)
    settings = {key: config[key] for key in _SETTINGS if config.get(key)} | lists
    length = settings.get("model_max_length")
    if isinstance(length, int | float) and length > _NO_LENGTH_LIMIT:
        del settings["model_max_length"]

    named, ordinary = model.named, model.ordinary_tokens()
    model = with_entries(model, (e for e in typed.entries if e.content not in named))
    listed = (t for ts in lists.values() for t in (ts.values() if isinstance(ts, dict) else ts))
    model = model.with_specials(t for t in (*roles.values(), *listed) if t.encode() not in ordinary)
    if roles.get("eos_token") == END_OF_TEXT and END_OF_TEXT in model.specials:
        del roles["eos_token"]  # it goes without saying
    conventions = Conventions(roles, model.conventions.template, templates, settings)
    return replace(model, conventions=conventions)


def _warn_of_unfollowed(file: Location, config: dict[str, Any], model: Model) -> None:
    """Whether transformers follows these settings depends on its version and the model's class."""
    remedies = {"add_prefix_space": "put a space before each text"}
    if model.conventions.template is None:
        remedies["add_bos_token"] = "add the token yourself, or train with --add-bos"
        remedies["add_eos_token"] = "add the token yourself"
    for key, remedy in remedies.items():
        if config.get(key) is True:
            log.warning("%s sets %s, which is not followed or kept: %s.", file, key, remedy)


def _content(token: object) -> str:
    return token if isinstance(token, str) else msgspec.convert(token, _Token).content


def _contents(tokens: object) -> list[str] | dict[str, str]:
    if isinstance(tokens, dict):
        return {name: _content(token) for name, token in tokens.items()}
    return list(map(_content, msgspec.convert(tokens, list[Any])))


def _chat_templates(file: Location, config: _Config) -> dict[str, str]:
    """Templates in files of their own replace those in the settings."""
    folder = beside(file, "additional_chat_templates")
    texts = {"default": _text(beside(file, "chat_template.jinja"))}
    if texts["default"] is not None and folder.is_folder():
        others = (other for other in folder.children() if other.name.endswith(".jinja"))
        texts |= {other.name.removesuffix(".jinja"): _text(other) for other in others}
    if in_files := {name: text for name, text in texts.items() if text is not None}:
        return in_files
    if isinstance(config.chat_template, list):
        return {item.name: item.template for item in config.chat_template}
    if isinstance(config.chat_template, str):
        return {"default": config.chat_template}
    return config.chat_template or {}


def _json(file: Location, kind: type[T]) -> T:
    with errors_naming(file):
        return msgspec.json.decode(_text(file) or "{}", type=kind)


def _text(file: Location) -> str | None:
    try:
        return read_text(file)
    except PassingStorageError:
        raise
    except StorageError as error:
        # A store may refuse to tell whether a file is there, and the ids do not need this one.
        if not isinstance(error, MissingFileError):
            log.warning("%s. Any roles or chat template in it are left out.", error)
        return None
