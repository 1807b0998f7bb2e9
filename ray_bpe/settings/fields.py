"""How a setting is described, and how those descriptions are read from a group."""

import dataclasses
import functools
import types
from collections.abc import Iterable, Iterator
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
)

from msgspec import Meta

from ray_bpe.errors import ConfigError

Name = Annotated[str, Meta(min_length=1)]
Positive = Annotated[int, Meta(ge=1, le=2**62)]
SIZE = "SIZE"  # as a metavar, it lets a number of bytes be written like 64MB
G = TypeVar("G", bound="Group")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Group:
    """Its subclasses are frozen dataclasses. One with several bases has their fields and checks."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for group in reversed(type(self).__mro__):
            vars(group).get("check", id)(self)

    def check(self) -> None:
        """Raise a `ValueError` if this group's own fields contradict each other."""

    def as_group(self, group: type[G]) -> G:
        """Return the settings that another group shares, with its defaults for the rest."""
        return group(
            **{key: getattr(self, key) for key in settings_of(group) if hasattr(self, key)}
        )


class About(NamedTuple):
    """What a setting's type does not tell. A setting without help has no flag."""

    help: str = ""
    metavar: str | None = None  # by default the choices, or none for a switch
    flag: str | None = None  # by default the key with dashes; several are separated by spaces
    overrides: tuple[str, ...] = ()  # keys of the config file that give way when this one is given
    is_url: bool = False  # whether it names something that a submitted job must reach
    repeats: bool = True  # for a list: whether its flag is given once for each item


class Setting(NamedTuple):
    key: str
    default: Any
    about: About
    is_list: bool
    choices: tuple[str, ...]


def settings_of(group: Any) -> dict[str, Setting]:
    return {field.name: _setting(field) for field in dataclasses.fields(group)}


def check_distinct(what: str, items: Iterable[str]) -> None:
    seen = set()
    for item in items:
        if item in seen:
            raise ConfigError(f"{what} {item!r} is given twice: remove one")
        seen.add(item)


def keep_one(group: Group, *rivals: str) -> None:
    if len(given := [key for key in rivals if getattr(group, key)]) > 1:
        raise ConfigError(f"both {given[0]} and {given[1]} are set: keep one")


@functools.cache
def _setting(field: dataclasses.Field[Any]) -> Setting:
    kinds = list(_alternatives(field.type))
    return Setting(
        field.name,
        field.default_factory() if callable(field.default_factory) else field.default,
        next((note for note in get_args(field.type) if isinstance(note, About)), About()),
        is_list=any(get_origin(kind) is tuple for kind in kinds),
        choices=tuple(c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)),
    )


def _alternatives(kind: Any) -> Iterator[Any]:
    """The plain types within any `Annotated` and `|`."""
    if get_origin(kind) is Annotated:
        yield from _alternatives(get_args(kind)[0])
    elif get_origin(kind) in (Union, types.UnionType):
        for member in get_args(kind):
            yield from _alternatives(member)
    else:
        yield kind
