"""The files beside `tokenizer.json` that `AutoTokenizer` uses.

They hold the roles of the special tokens, the chat templates and a few settings, and they may add
tokens or change their flags.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import msgspec

from ray_bpe.errors import MissingFileError, PassingStorageError, StorageError
from ray_bpe.formats.added_tokens import UNNUMBERED, Entry
from ray_bpe.formats.found import beside, errors_naming, read_text
from ray_bpe.formats.table import FORMATS
from ray_bpe.logs import log
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import END_OF_TEXT, Conventions, Model, Slot, Template

T = TypeVar("T")

_, FILE_NAME = FORMATS["huggingface"].files
_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "split_special_tokens")
_OLD_LIST, _NEW_LIST = _TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
# In this order transformers gives them ids, if the vocabulary lacks them.
_USUAL_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_NO_LENGTH_LIMIT = 10**18  # transformers writes 10³⁰ to say that


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Typed(msgspec.Struct):
    added_tokens_decoder: dict[int, Entry] | None = None
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


def render(model: Model, entries: list[Entry]) -> bytes:
    conventions, settings = model.conventions, dict(model.conventions.settings)
    # transformers 4 fails on a list under the newer name, and 5 reads both.
    if isinstance(settings.get(_NEW_LIST), list):
        settings[_OLD_LIST] = [
            *dict.fromkeys(settings.pop(_NEW_LIST) + settings.get(_OLD_LIST, []))
        ]
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **dict(sorted((model.roles | settings).items())),
    }
    if model.recipe.prefix_space and not model.recipe.sentencepiece:
        config["add_prefix_space"] = True  # or transformers 4 would turn it off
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


class Config(NamedTuple):
    """What the files beside a vocabulary say. By default, nothing."""

    conventions: Conventions = Conventions()  # its template is that of `add_bos_token` and its like
    overriding: Sequence[Entry] = ()  # these replace the vocabulary's own of the same text
    further: Sequence[Entry] = ()  # these count only if it has none

    def entries(self, own: Sequence[Entry] = ()) -> list[Entry]:
        """List all special and added tokens, in the order in which transformers adds them."""
        entries, roles = list(own), self.conventions.roles.values()
        for entry in sorted({*self.overriding} - {*own}, key=lambda entry: entry.id):
            entries.append(entry.as_special() if entry.content in roles else entry)
        known = {entry.content: entry for entry in entries}
        return entries + [e for e in self.further if known.setdefault(e.content, e) is e]

    def applied_to(self, model: Model, with_template: bool = True) -> Model:
        """The model must have the `entries` already. Its own template stays."""
        own = model.conventions
        roles = own.roles | self.conventions.roles
        if roles.get("eos_token") == END_OF_TEXT and END_OF_TEXT in model.specials:
            del roles["eos_token"]  # it goes without saying
        template = own.template or (self.conventions.template if with_template else None)
        conventions = msgspec.structs.replace(self.conventions, roles=roles, template=template)
        return replace(model, conventions=conventions)


def read_config(vocabulary: Location) -> Config:
    file = beside(vocabulary, FILE_NAME)
    config, older_ids = json_in(file, dict[str, Any]), dict[str, int]()
    if "added_tokens_decoder" not in config:  # where it is, transformers ignores the older files
        config |= json_in(beside(file, "special_tokens_map.json"), dict[str, Any])
        older_ids = json_in(beside(file, "added_tokens.json"), dict[str, int])
    with errors_naming(file):
        typed = msgspec.convert(config, _Typed, strict=False)
        keys = dict.fromkeys([*_USUAL_ROLES, *(key for key in config if key.endswith("_token"))])
        given = (key for key in keys if config.get(key) and isinstance(config[key], str | dict))
        of_roles = {key: _special(config[key]) for key in given}
        specials, lists = list(of_roles.values()), dict[str, Any]()
        for key in filter(config.get, _TOKEN_LISTS):
            tokens = msgspec.convert(config[key], list[Any] | dict[str, Any])
            listed = list(map(_special, tokens.values() if isinstance(tokens, dict) else tokens))
            texts, specials = [entry.content for entry in listed], specials + listed
            lists[key] = (
                dict(zip(tokens, texts, strict=True)) if isinstance(tokens, dict) else texts
            )
    settings = {key: config[key] for key in _SETTINGS if config.get(key)} | lists
    length = settings.get("model_max_length")
    if isinstance(length, int | float) and length > _NO_LENGTH_LIMIT:
        del settings["model_max_length"]
    roles = {key: entry.content for key, entry in of_roles.items()}
    special_texts = {entry.content for entry in specials}
    older = [
        Entry(id=i, content=t, special=t in special_texts, normalized=t not in special_texts)
        for t, i in sorted(older_ids.items(), key=lambda item: item[1])
    ]
    return Config(
        Conventions(roles, _template(config, roles), _chat_templates(file, typed), settings),
        [entry.at(i) for i, entry in (typed.added_tokens_decoder or {}).items()],
        older + specials,
    )


def _special(token: object) -> Entry:
    """A token is given as its text, or with its flags."""
    entry = Entry(content=token) if isinstance(token, str) else msgspec.convert(token, Entry)
    return entry.as_special().at(UNNUMBERED)


def _template(config: dict[str, Any], roles: dict[str, str]) -> Template | None:
    bos, eos = (
        [roles[role]] if config.get(f"add_{role}") is True and role in roles else []
        for role in ("bos_token", "eos_token")
    )
    single = (*map(Slot, bos), Slot(text="A"), *map(Slot, eos))
    second = (Slot(slot.token, "B" if slot.text else None, type_id=1) for slot in single)
    return Template(single, (*single, *second)) if bos or eos else None


def _chat_templates(file: Location, config: _Typed) -> dict[str, str]:
    """Templates in files of their own replace those in the settings."""
    folder = beside(file, "additional_chat_templates")
    texts = {"default": _text(beside(file, "chat_template.jinja"))}
    if is_listed(folder) and folder.is_folder():
        others = (other for other in folder.children() if other.name.endswith(".jinja"))
        texts |= {other.name.removesuffix(".jinja"): _text(other) for other in others}
    if in_files := {name: text for name, text in texts.items() if text is not None}:
        return in_files
    if isinstance(config.chat_template, list):
        return {item.name: item.template for item in config.chat_template}
    if isinstance(config.chat_template, str):
        return {"default": config.chat_template}
    return config.chat_template or {}


def json_in(file: Location, kind: type[T]) -> T:
    text = _text(file)
    with errors_naming(file):
        return msgspec.json.decode("{}" if text is None else text, type=kind)


def _text(file: Location) -> str | None:
    try:
        return read_text(file)
    except PassingStorageError:
        raise
    except StorageError as error:
        if isinstance(error, MissingFileError):
            return None
        if is_listed(file):
            raise
        # A store that may not be listed answers so for an absent file.
        log.warning("%s. It is taken to be absent.", error)
        return None


def is_listed(file: Location) -> bool:
    """Say whether the file is known to be there. A store may refuse to tell."""
    try:
        return file.exists()
    except PassingStorageError:
        raise
    except StorageError:
        return False
