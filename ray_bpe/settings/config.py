"""The flat keys that users write, as flags, in a YAML file or in Python, made into a job's spec.

docs/configuration.md describes each key.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from ray_bpe.errors import ConfigError, did_you_mean
from ray_bpe.settings import specs
from ray_bpe.settings.fields import RIVALS, SIZE, G, check_distinct, settings_of
from ray_bpe.settings.filters import keep_as_typed
from ray_bpe.settings.inputs import Source
from ray_bpe.settings.sentencepiece import as_items
from ray_bpe.settings.specs import CountSpec, Spec
from ray_bpe.settings.tokenizing import TokenizeOptions
from ray_bpe.settings.vocabulary import TOKEN_LISTS, check_is_one_token

S = TypeVar("S", bound=Spec)
_LONE_SIZE = re.compile(r"(?:(?<=^vocab_size)|(?<=^add))\[0\]")


class Config(specs.PruneOptions, specs.ReportOptions, TokenizeOptions, specs.TrainSpec):
    """Every setting of every job. None means "not given"."""

    def __post_init__(self) -> None:
        """Each job checks the settings that it takes."""


def make_spec(kind: type[S], file: str | os.PathLike[str] | None = None, /, **settings: Any) -> S:
    config = make_config(file, **settings)
    for key in kind.cannot_obey:
        if getattr(config, key):
            raise ConfigError(
                f"{key} does not apply to {kind.command}, and would be lost: remove it"
            )
    if config.superwords_after and not issubclass(kind, CountSpec):
        config = replace(config, pattern=None, regex=None, steps=())  # only the first stage's
    try:
        spec = config.as_group(kind)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    return _with_hub_urls(spec)


def _with_hub_urls(spec: S) -> S:
    """It is decided once, and here, whether a tokenizer's name is a path: a job may run afar."""
    from ray_bpe.storage.hub_names import path_or_hub

    urls: dict[str, Any] = {}
    for key in ("tokenizer", "from_tokenizer", "like"):
        if name := getattr(spec, key, None):
            urls[key] = path_or_hub(name, spec.input_storage_options)
    if names := getattr(spec, "tokenizers", None):
        urls["tokenizers"] = tuple(path_or_hub(n, spec.input_storage_options) for n in names)
    return replace(spec, **urls) if urls else spec


def make_options(group: type[G], /, **settings: Any) -> G:
    """For what is no job, and only opens a tokenizer. Its `pattern` may be an expression too."""
    _check_keys(settings, group)
    if settings.get("pattern") and not (settings.get("steps") or settings.get("regex")):
        settings["steps"] = settings.pop("pattern")
    return make_config(**settings).as_group(group)


def make_config(file: str | os.PathLike[str] | None = None, /, **settings: Any) -> Config:
    """Settings override the YAML file. A setting of None is not given."""
    _check_keys(settings, Config)
    given = {key: value for key, value in settings.items() if value is not None}
    overridden = {key for rivals in RIVALS if given.keys() & rivals for key in rivals}
    stored = read_yaml(file) if file is not None else {}
    merged = {key: value for key, value in stored.items() if key not in overridden} | given
    for key in given.keys() & stored.keys():
        if isinstance(given[key], dict) and isinstance(stored[key], dict):
            merged[key] = stored[key] | given[key]
    if merged.get("parity") in (True, "true") and merged.get("tie_break") is None:
        merged["tie_break"] = "largest_content"
    try:
        return msgspec.convert(_normalized(merged, Config), Config, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        where = f"{re.sub(_LONE_SIZE, '', place.rstrip('`'))}: " if place else ""
        is_misread = re.fullmatch("Expected `str.*got `(bool|int|float)`", problem)
        raise ConfigError(where + problem + (": put it in quotes" if is_misread else "")) from None


def read_yaml(file: str | os.PathLike[str]) -> dict[str, Any]:
    import yaml

    from ray_bpe.storage.location import Location

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value if isinstance(key.value, str)]
            check_distinct(f"in {location}, the key", keys)
            for key, value in node.value:
                if key.value == "where":
                    keep_as_typed(value)
            return super().construct_mapping(node, deep)

    # No setting is a date, but a folder may be named like one.
    Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
    location = Location.of(file)
    try:
        settings = yaml.load(location.read(), Loader)
    except yaml.MarkedYAMLError as error:
        # The parser's own message quotes the line, which may hold a secret.
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}" if mark else "its end"
        raise ConfigError(f"{location} is not valid YAML at {place}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{location} is not UTF-8 text at byte {error.position}: save it as UTF-8"
        ) from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{location} must hold `key: value` lines, such as `vocab_size: 32000`")
    return settings


def parse_size(key: str, size: Any) -> Any:
    """'64MB' is 64 million bytes, and '64MiB' is 64 × 2²⁰."""
    if not isinstance(size, str):
        return size
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", size.strip().lower())
    if not match:
        raise ConfigError(f"{key}: {size!r} is not a size: write it like 64MB or 2GiB")
    power = " kmgt".index(match[2] or " ")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _parse_tokens(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?)([kmbt]?)", text.lower())):
        raise ConfigError(f"total_tokens: {text!r} is no number: write it like 500M, 10B or 1.5T")
    return round(float(match[1]) * 1e3 ** " kmbt".index(match[2] or " "))


def _normalized(settings: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """Accept the short forms: one item for a list, a path object for a URL, a size with a unit."""
    _check_keys(settings, kind)
    result, known = {}, settings_of(kind)
    for key, value in settings.items():
        if value is None:
            continue
        if key == "vocab_size" and isinstance(value, str):
            value = _parse_vocab_sizes(value)
        elif key == "add" and isinstance(value, str):
            value = _parse_additions(value)
        elif key in TOKEN_LISTS and isinstance(value, str):
            check_is_one_token(key, value)
        elif key == "special_token_ids" and isinstance(value, Mapping):
            value = [f"{token}={i}" for token, i in value.items()]
        elif key == "total_tokens" and isinstance(value, str):
            value = _parse_tokens(value)
        elif key == "sentencepiece":
            value = list(as_items(value))
        setting = known[key]
        if key == "sources" and isinstance(value, list | tuple):
            value = [_normalized(s, Source) if isinstance(s, Mapping) else s for s in value]
        elif setting.is_list and key != "sources":
            items = value if isinstance(value, list | tuple) else [value]
            value = [_plain(item) for item in items]
        elif setting.metavar == SIZE:
            value = parse_size(key, value)
        elif (choices := setting.choices) and value not in choices:
            raise ConfigError(f"{key}: {value!r} is unknown; {did_you_mean(value, choices)}")
        result[key] = _plain(value)
    return result


def _parse_vocab_sizes(text: str) -> list[str]:
    sizes = [size.strip() for size in text.split(",")]
    groups = [size for size in sizes[1:] if len(size) == 3]
    if groups and (len(sizes[0]) < 3 or any(group < "256" for group in groups)):
        raise ConfigError(f"vocab_size: commas separate sizes, so write {text} without them")
    return sizes


def _parse_additions(text: str) -> list[str]:
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text) and re.match(r"\d\d?,|.*,0", text):
        raise ConfigError(f"add: commas separate sizes, so write {text} without them")
    return [size.strip() for size in text.split(",")]


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_keys(settings: Mapping[str, Any], kind: type) -> None:
    known = settings_of(kind)
    for key in settings:
        if key not in known:
            # A flag's name, such as `special`, stands for its own key and not for the likeliest.
            meant = [k for k, setting in known.items() if setting.flag == f"--{key}"]
            advice = did_you_mean(meant[0] if meant else key, known)
            raise ConfigError(f"unknown key {key!r}; {advice}")
