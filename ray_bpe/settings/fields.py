"""How a setting is described, and how those descriptions are read from a group."""

import copy
import dataclasses
import functools
import typing
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from msgspec import Meta

from ray_bpe.errors import ConfigError

Name = Annotated[str, Meta(min_length=1)]
Positive = Annotated[int, Meta(ge=1, le=2**62)]
SIZE = "SIZE"  # as a metavar, it lets a number of bytes be written like 64MB
# Only one of each may be set. One that is given overrides its rivals in the config file.
RIVALS = (
    ("inputs", "sources"),
    ("pattern", "regex", "steps", "sentencepiece"),
    ("from_tokenizer", "like"),
    ("vocab_size", "add"),
    ("checkpoint", "no_checkpoint"),
    ("eos_token", "no_eos"),
)
G = TypeVar("G", bound="Group")


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
class Group:
    """Its subclasses are frozen dataclasses. One with several bases has their fields and checks."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for group in reversed(type(self).__mro__):
            vars(group).get("check", id)(self)
        for rivals in RIVALS:
            if len(given := [key for key in rivals if getattr(self, key, None)]) > 1:
                raise ConfigError(f"both {given[0]} and {given[1]} are set: keep one")

    def check(self) -> None:
        """Raise a `ValueError` if this group's own fields contradict each other."""

    def as_group(self, group: type[G]) -> G:
        """Return the settings that another group shares, with its defaults for the rest."""
        return group(**{k: getattr(self, k) for k in settings_of(group) if hasattr(self, k)})


class Setting(NamedTuple):
    default: Any
    help: str = ""  # with none, there is no flag
    metavar: str | None = None  # by default the choices, or none for a switch
    flag: str | None = None  # by default the key with dashes; several are separated by spaces
    is_url: bool = False  # whether it names something that a submitted job must reach
    repeats: bool = True  # for a list: whether its flag is given once for each item
    # These follow from the field's type.
    is_list: bool = False
    choices: tuple[str, ...] = ()


def setting(default: Any, *args: Any, **options: Any) -> Any:
    """Describe a field, with the arguments of `Setting`."""
    about = {"setting": Setting(default, *args, **options)}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=about)


def settings_of(group: Any) -> dict[str, Setting]:
    return {field.name: _setting(field) for field in dataclasses.fields(group)}


def check_distinct(what: str, items: Iterable[str]) -> None:
    seen = set()
    for item in items:
        if item in seen:
            raise ConfigError(f"{what} {item!r} is given twice: remove one")
        seen.add(item)


@functools.cache
def _setting(field: dataclasses.Field[Any]) -> Setting:
    kinds = list(_parts_of(field.type))
    described: Setting = field.metadata.get("setting") or Setting(field.default)
    return described._replace(
        is_list=any(get_origin(kind) is tuple for kind in kinds),
        choices=tuple(c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)),
    )


def _parts_of(kind: Any) -> list[Any]:
    """Return a type, and those within it at any depth."""
    return [kind, *(part for inner in get_args(kind) for part in _parts_of(inner))]
