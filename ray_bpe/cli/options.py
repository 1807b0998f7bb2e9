"""This module makes flags from the settings' definitions. The config alone validates them."""

import logging
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import click
import msgspec

from ray_bpe.errors import ConfigError
from ray_bpe.settings.config import Config, choices_of, make_config, recipe_of
from ray_bpe.settings.fields import Setting, settings_of
from ray_bpe.settings.vocabulary import parse_special_ids
from ray_bpe.storage.credentials import literal_secrets

log = logging.getLogger(__name__)

Command = TypeVar("Command", bound=Callable[..., Any])
Flag = Callable[[Any], Any]


def flags(*groups: list[Flag]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for flag in reversed([flag for group in groups for flag in group]):
            command = flag(command)
        return command

    return decorate


def flags_of(*groups: type[msgspec.Struct] | str, without: Collection[str] = ()) -> list[Flag]:
    """Make `--config`, and the flags of whole groups of settings and of single keys."""
    settings = settings_of(Config)
    keys = [key for g in groups for key in ([g] if isinstance(g, str) else settings_of(g))]
    # Inputs are a command's arguments.
    wanted = [settings[key] for key in keys if key not in (*without, "inputs")]
    config = click.option(
        "--config", metavar="FILE.yaml", help="Settings from a file. Flags override it."
    )
    return [config, *(_flag_of(setting) for setting in wanted if setting.has_flag)]


def unstored_flags(*, only_presets: bool = False) -> list[Flag]:
    """Make the flags that say what a tokenizer's file does not store."""
    settings = settings_of(Config)
    presets = click.Choice(choices_of(settings["pattern"]))
    pattern: dict[str, Any] = {"type": presets} if only_presets else {"metavar": "PRESET|RE"}
    return [
        _one_pattern_flag("--pattern", **pattern, help="For a format that stores none."),
        _one_pattern_flag("--regex", metavar="RE", help="A pattern that is no preset's name."),
        _flag_of(settings["steps"]),
        _flag_of(settings["normalize"]),
        click.option(
            "--special",
            metavar="TOKEN",
            multiple=True,
            help="A special token that the file does not store. Repeat it, in the order of ids.",
        ),
        _flag_of(settings["special_token_ids"]),
    ]


def unstored_of(given: dict[str, Any]) -> dict[str, Any]:
    """Take the values of `unstored_flags` out of `given`, as arguments for `read_model`."""
    pattern, regex, steps = given.pop("pattern"), given.pop("regex"), given.pop("steps")
    rivals = {"--pattern": pattern, "--regex": regex, "--step": steps}
    if len(used := [flag for flag, value in rivals.items() if value]) > 1:
        raise ConfigError(f"both {used[0]} and {used[1]} are given: keep one")
    return {
        "pattern": recipe_of([pattern] if pattern else steps, regex, given.pop("normalize")),
        "specials": given.pop("special") or None,
        "special_ids": parse_special_ids(given.pop("special_token_ids")),
    }


def config_of(given: dict[str, Any]) -> Config:
    settings = {key: value for key, value in given.items() if value not in ((), {}, False)}
    return make_config(settings.pop("config", None), **settings)


def _flag_of(setting: Setting) -> Flag:
    about, choices = setting.about, choices_of(setting)
    names = f"{about.flag or '--' + setting.key.replace('_', '-')} {setting.key}"
    if setting.default == {}:
        return storage_flag(names, about.help)
    repeats = setting.is_list and about.repeats
    help = about.help.replace("{choices}", ", ".join(choices))
    if repeats:
        text, bracket, default = help.partition("  [")
        help = f"{text} Repeatable.{bracket}{default}"
    if setting.default is False:
        return click.option(*names.split(), is_flag=True, help=help)
    if setting.default not in (None, ()):
        help += f"  [default: {str(setting.default).removesuffix('.0')}]"
    metavar = about.metavar or "|".join(choices)
    if setting.key in ("pattern", "regex"):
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


def input_flag(about: str) -> Flag:
    """It is for the commands whose arguments are tokenizers, and so cannot be the inputs."""
    help = f"{about} Repeatable."
    return click.option("--input", "inputs", metavar="PATH", multiple=True, help=help)


def storage_flag(names: str, subject: str) -> Flag:
    help = f"An fsspec option for {subject}, such as endpoint_url=URL or anon=true. Repeatable."
    return click.option(
        *names.split(), metavar="KEY=VALUE", help=help, multiple=True, callback=_storage_options
    )
