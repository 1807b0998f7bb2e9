"""This module says how a setting is described, and reads those descriptions from a struct."""

import functools
import types
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec
from msgspec import Meta

from ray_bpe.errors import ConfigError

Name = Annotated[str, Meta(min_length=1)]
Positive = Annotated[int, Meta(ge=1, le=2**62)]
SIZE = "SIZE"  # as a metavar, it lets a number of bytes be written like 64MB


class About(NamedTuple):
    """What a setting's type does not tell. A setting without one has no flag."""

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
    has_flag: bool
    is_list: bool
    choices: tuple[str, ...]


@functools.cache
def settings_of(kind: type[msgspec.Struct]) -> dict[str, Setting]:
    return {field.name: _setting(field) for field in msgspec.structs.fields(kind)}


def check_distinct(what: str, items: Iterable[str]) -> None:
    seen = set()
    for item in items:
        if item in seen:
            raise ConfigError(f"{what} {item!r} is given twice: remove one")
        seen.add(item)


def _setting(field: msgspec.structs.FieldInfo) -> Setting:
    about = next((note for note in get_args(field.type) if isinstance(note, About)), None)
    kinds = list(_alternatives(field.type))
    return Setting(
        field.name,
        field.default_factory() if callable(field.default_factory) else field.default,
        about or About(),
        has_flag=about is not None,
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
