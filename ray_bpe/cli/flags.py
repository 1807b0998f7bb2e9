"""Flags, made from the definitions of the settings. A job's spec alone validates them."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import click

from ray_bpe.errors import ConfigError
from ray_bpe.logs import log
from ray_bpe.settings.config import S, make_config, make_spec
from ray_bpe.settings.fields import Group, Setting, settings_of
from ray_bpe.settings.vocabulary import RecipeOptions
from ray_bpe.storage.credentials import literal_secrets

Command = TypeVar("Command", bound=Callable[..., Any])
Flag = Callable[[Any], Any]

CONFIG = click.option("--config", metavar="FILE.yaml", help="Settings that flags override.")
INPUTS = click.argument("inputs", nargs=-1, metavar="INPUT...")


def flags(*each: Flag) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for flag in reversed(each):
            command = flag(command)
        return command

    return decorate


def flags_of(group: type[Group], without: Collection[str] = ()) -> list[Flag]:
    return [_flag_of(k, s) for k, s in settings_of(group).items() if s.help and k not in without]


def spec_of(kind: type[S], given: dict[str, Any]) -> S:
    settings = _without_unset(given)
    return make_spec(kind, settings.pop("config", None), **settings)


def recipe_options_of(given: dict[str, Any]) -> RecipeOptions:
    """For the commands that only open a tokenizer, whose `--pattern` may be an expression too."""
    if given["pattern"] and not (given["steps"] or given["regex"]):
        given = given | {"pattern": None, "steps": given["pattern"]}
    return make_config(**_without_unset(given)).as_group(RecipeOptions)


def input_flag(about: str) -> Flag:
    """It is for the commands whose arguments are tokenizers, and so cannot be the inputs."""
    help = f"{about} Repeatable."
    return click.option("--input", "inputs", metavar="PATH", multiple=True, help=help)


def storage_flag(names: str, subject: str) -> Flag:
    help = f"An fsspec option for {subject}, such as endpoint_url=URL or anon=true. Repeatable."
    return click.option(
        *names.split(), metavar="KEY=VALUE", help=help, multiple=True, callback=_storage_options
    )


def _without_unset(given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value not in ((), {}, False)}


def _flag_of(key: str, setting: Setting) -> Flag:
    choices = setting.choices
    names = f"{setting.flag or '--' + key.replace('_', '-')} {key}"
    if setting.default == {}:
        return storage_flag(names, setting.help)
    repeats = (setting.is_list and setting.repeats) or key == "text_field"
    help = setting.help.replace("{choices}", ", ".join(choices))
    if repeats:
        text, bracket, default = help.partition("  [")
        help = f"{text} Repeatable.{bracket}{default}"
    if setting.default is False:
        return click.option(*names.split(), is_flag=True, help=help)
    if setting.default not in (None, ()):
        help += f"  [default: {str(setting.default).removesuffix('.0')}]"
    metavar = setting.metavar or "|".join(choices)
    if key in ("pattern", "regex"):
        return _one_pattern_flag(*names.split(), metavar=metavar, help=help)
    return click.option(*names.split(), metavar=metavar, multiple=repeats, help=help)


def _one_pattern_flag(*names: str, **options: Any) -> Flag:
    """Of several the last wins, as with any flag, but here the user may have meant a sequence."""

    def last(_context: Any, flag: click.Parameter, values: tuple[str, ...]) -> str | None:
        if len(set(values)) > 1:
            log.warning(
                "%s is given %d times, and only the last counts. To apply one after another, give "
                "each with --step.",
                *(flag.opts[0], len(values)),
            )
        return values[-1] if values else None

    return click.option(*names, multiple=True, callback=last, **options)


def _storage_options(_context: Any, _flag: Any, pairs: tuple[str, ...]) -> dict[str, Any]:
    if not all("=" in pair for pair in pairs):
        raise ConfigError("a storage option is KEY=VALUE, such as anon=true")
    words = {"true": True, "false": False}
    options = {k: words.get(v.lower(), v) for k, v in (pair.split("=", 1) for pair in pairs)}
    if secrets := literal_secrets(options):
        raise ConfigError(
            f"the storage option {secrets[0]!r} is a secret, and others can read a command line: "
            f"put it in a variable and pass '{secrets[0]}=${{VARIABLE}}', with the quotes"
        )
    return options
