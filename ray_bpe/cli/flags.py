"""Flags, made from the definitions of the settings. A job's spec alone validates them."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import click

from ray_bpe.errors import ConfigError
from ray_bpe.settings.config import S, make_options, make_spec
from ray_bpe.settings.fields import G, Group, Setting, settings_of
from ray_bpe.settings.vocabulary import TOKEN_LISTS, check_is_one_token
from ray_bpe.storage.credentials import literal_secrets

Command = TypeVar("Command", bound=Callable[..., Any])
Flag = Callable[[Any], Any]

# Of another flag that is repeated the last counts, as is usual. Of these, a user may mean all.
_TO_GIVE_SEVERAL = {
    **dict.fromkeys(("pattern", "regex"), ", or give each with --step to apply them in turn"),
    **dict.fromkeys(("vocab_size", "add"), ", with commas between sizes"),
    **dict.fromkeys(
        ("config", "superwords_regex", "from_tokenizer", "like", "eos_token", "separator"), ""
    ),
}


def _only_one(_context: Any, flag: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(set(values)) > 1:
        remedy = _TO_GIVE_SEVERAL[flag.name or ""]
        raise ConfigError(f"{flag.opts[0]} is given {len(values)} times: give it once{remedy}")
    return values[0] if values else None


CONFIG = click.option(
    "--config",
    metavar="FILE.yaml",
    multiple=True,
    callback=_only_one,
    help="Settings that flags override.",
)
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


def options_of(group: type[G], given: dict[str, Any]) -> G:
    return make_options(group, **_without_unset(given))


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
    check = _only_one if key in _TO_GIVE_SEVERAL else _each_one if key in TOKEN_LISTS else None
    return click.option(
        *names.split(), metavar=metavar, multiple=repeats or bool(check), callback=check, help=help
    )


def _each_one(_context: Any, flag: click.Parameter, tokens: tuple[str, ...]) -> tuple[str, ...]:
    for token in tokens:
        check_is_one_token(flag.opts[0], token)
    return tokens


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
