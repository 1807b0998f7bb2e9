"""This module joins the structs of `options` into the flat `Config` that users write.

The flags, the YAML file and the Python functions all become one. Only jobs see it: each hands the
layers below the small struct that they need. docs/configuration.md describes each key.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_args

import msgspec

from ray_bpe.errors import ConfigError, did_you_mean
from ray_bpe.pretokenize.patterns import PRESETS, steps_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.fields import SIZE, Setting, check_distinct, settings_of
from ray_bpe.settings.inputs import InputOptions, ReadOptions, Source
from ray_bpe.settings.running import OutputOptions, RunOptions
from ray_bpe.settings.specs import TokenizeOptions
from ray_bpe.settings.vocabulary import LearnOptions, MethodOptions, Normalize, RecipeOptions

Options = TypeVar("Options", bound=msgspec.Struct)
_LONE_SIZE = re.compile(r"(?:(?<=^vocab_size)|(?<=^add))\[0\]")
# The settings of `train`. Those of other jobs join them in `Config`.
GROUPS = (
    InputOptions,
    ReadOptions,
    RecipeOptions,
    LearnOptions,
    MethodOptions,
    OutputOptions,
    RunOptions,
)
_ALL_GROUPS = (*GROUPS, TokenizeOptions)

if TYPE_CHECKING:

    class _AllFields(
        InputOptions,
        ReadOptions,
        RecipeOptions,
        LearnOptions,
        OutputOptions,
        RunOptions,
        MethodOptions,
        TokenizeOptions,
        frozen=True,
        kw_only=True,
    ): ...

else:
    # A struct cannot have several bases, so their fields are copied.
    _AllFields = msgspec.defstruct(
        "_AllFields",
        [
            (field.name, field.type, settings_of(group)[field.name].default)
            for group in _ALL_GROUPS
            for field in msgspec.structs.fields(group)
        ],
        frozen=True,
        kw_only=True,
    )


class Config(_AllFields, frozen=True, kw_only=True):
    """Every setting of a job. `make_config` makes one and validates it. None means "not given"."""

    def __post_init__(self) -> None:
        for group in _ALL_GROUPS:
            self.options(group)  # each checks its own fields
        if self.add and self.vocab_size:
            raise ValueError("both vocab_size and add are set: keep one")
        for key in ("add", "first_new_id"):
            if getattr(self, key) and not self.from_tokenizer:
                raise ValueError(f"{key} is for an extension: name the old tokenizer with --from")
        self.options(MethodOptions).check_languages(self.sources)
        if self.parity and self.from_tokenizer:
            raise ValueError("parity cannot be used with --from: train anew, perhaps with --like")
        if self.parity and self.tie_break != "largest_content":
            raise ValueError("parity breaks ties by largest_content: drop tie_break")
        has_fractions = any(s.share or (s.weight or 0) % 1 for s in self.sources)
        if self.min_frequency > 1 and (has_fractions or self.temperature):
            raise ValueError(
                "min_frequency applies to multiplied counts, and with shares or fractional weights "
                "the multipliers have no natural scale: use whole weights"
            )

    def options(self, group: type[Options]) -> Options:
        """The settings of one group."""
        return group(**{key: getattr(self, key) for key in group.__struct_fields__})

    @property
    def given_recipe(self) -> Recipe:
        """The recipe as far as it is given: it has no steps if none are."""
        steps = (self.pattern,) if self.pattern else self.steps
        return recipe_of(steps, self.regex, self.normalize)

    def all_sources(self) -> tuple[Source, ...]:
        return self.options(InputOptions).all_sources()

    def for_counting(self) -> "Config":
        """Leave out the settings that apply after counting."""
        replace = msgspec.structs.replace
        unset = dict.fromkeys(("weight", "share", "parity_text", "parity_ratio"))
        sources = tuple(replace(source, **unset) for source in self.sources)
        later = {"counts": (), "vocab_size": (), "add": (), "chat_template": None}
        return replace(self, sources=sources, **later, **msgspec.structs.asdict(MethodOptions()))

    def require(self, *keys: str) -> None:
        for key in keys:
            if not (getattr(self, key) or (key == "vocab_size" and self.add)):
                flag = "--" + key.replace("_", "-")
                raise ConfigError(f"{key} is not set: pass {flag}, or set it in the config file")


def recipe_of(steps: Iterable[str], regex: str | None, normalize: str | None) -> Recipe:
    """Each of `steps` may name a preset. `regex` never does."""
    if normalize not in (None, *get_args(Normalize)):
        choices = get_args(Normalize)
        raise ConfigError(
            f"normalize: {normalize!r} is unknown; {did_you_mean(normalize, choices)}"
        )
    expanded = [step for name in steps for step in steps_of(name)]
    return Recipe((regex,) if regex else tuple(expanded), cast(Normalize | None, normalize))


def choices_of(setting: Setting) -> tuple[str, ...]:
    """The presets are defined above `options`, so its types cannot list them."""
    return tuple(PRESETS) if setting.about.metavar == "PRESET" else setting.choices


def make_config(file: str | os.PathLike[str] | None = None, /, **settings: Any) -> Config:
    """Settings override the YAML file. A setting of None is not given."""
    _check_keys(settings, Config)
    given = {key: value for key, value in settings.items() if value is not None}
    overridden = {rival for key in given for rival in settings_of(Config)[key].about.overrides}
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


def _normalized(settings: Mapping[str, Any], kind: type[msgspec.Struct]) -> dict[str, Any]:
    """Accept the short forms: one item for a list, a path object for a URL, a size with a unit."""
    _check_keys(settings, kind)
    result = {}
    for key, value in settings.items():
        if value is None:
            continue
        if key == "vocab_size" and isinstance(value, str):
            value = _parse_vocab_sizes(value)
        elif key == "add" and isinstance(value, str):
            value = _parse_additions(value)
        elif key == "special_token_ids" and isinstance(value, Mapping):
            value = [f"{token}={i}" for token, i in value.items()]
        setting = settings_of(kind)[key]
        if key == "sources" and isinstance(value, list | tuple):
            value = [_normalized(s, Source) if isinstance(s, Mapping) else s for s in value]
        elif setting.is_list and key != "sources":
            items = value if isinstance(value, list | tuple) else [value]
            value = [_plain(item) for item in items]
        elif setting.about.metavar == SIZE:
            value = parse_size(key, value)
        elif (choices := choices_of(setting)) and value not in choices:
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


def _check_keys(settings: Mapping[str, Any], kind: type[msgspec.Struct]) -> None:
    for key in settings:
        if key not in kind.__struct_fields__:
            # A flag's name, such as `special`, stands for its own key and not for the likeliest.
            meant = [
                k for k, setting in settings_of(kind).items() if setting.about.flag == f"--{key}"
            ]
            advice = did_you_mean(meant[0] if meant else key, kind.__struct_fields__)
            raise ConfigError(f"unknown key {key!r}; {advice}")
