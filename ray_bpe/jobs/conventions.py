"""This module applies the settings for roles and templates to a model's conventions."""

import re
from collections.abc import Iterator
from itertools import dropwhile

import msgspec

from ray_bpe.errors import ConfigError
from ray_bpe.formats.found import read_text
from ray_bpe.settings.config import Config
from ray_bpe.settings.vocabulary import RecipeOptions
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import END_OF_TEXT, Conventions, Model, Slot, Template

# transformers adds this pair of tags to Jinja, to mark what the assistant says.
_GENERATION_TAG = re.compile(r"{%[-+]?\s*(?:end)?generation\s*[-+]?%}")


def conventions_of(config: Config, base: Model) -> Conventions:
    old = base.conventions
    given = config.options(RecipeOptions).roles
    roles = old.roles | given
    if given.get("eos_token") == END_OF_TEXT:
        del roles["eos_token"]  # it goes without saying
    template = old.template and _following_roles(old.template, old.roles, given)
    if config.add_bos:
        if "bos_token" not in roles or roles["bos_token"] not in (*base.named, *given.values()):
            raise ConfigError("--add-bos needs a special token to add: name it with --bos-token")
        template = _starting_with(roles["bos_token"], template)
    chat_templates = old.chat_templates
    if config.chat_template:
        file = Location.of(config.chat_template, config.input_storage_options)
        chat_templates = chat_templates | {"default": _read_chat_template(file)}
    return Conventions(roles, template, chat_templates, old.settings)


def _following_roles(template: Template, old: dict[str, str], given: dict[str, str]) -> Template:
    """Add the tokens that now have the roles. One token may have had both, so its place decides."""

    def updated(slots: tuple[Slot, ...]) -> Iterator[Slot]:
        roles = ["bos_token", "eos_token"]
        for slot in slots:
            roles = ["eos_token", "bos_token"] if slot.text else roles
            role = next((r for r in roles if slot.token and old.get(r) == slot.token), "")
            yield msgspec.structs.replace(slot, token=given.get(role, slot.token))

    return Template(tuple(updated(template.single)), tuple(updated(template.pair)))


def _starting_with(token: str, old: Template | None) -> Template:
    """The token replaces whatever an old template has before the first text."""
    if old is None:
        return Template.starting_with(token)
    single, pair = (
        (Slot(token), *dropwhile(lambda slot: slot.token, slots))
        for slots in (old.single, old.pair)
    )
    return Template(single, pair)


def _read_chat_template(file: Location) -> str:
    import jinja2

    text = read_text(file)
    if not text.strip():
        raise ConfigError(f"the chat template {file} is empty: check the path")
    try:
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"], autoescape=True)
        environment.parse(_GENERATION_TAG.sub("", text))
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"the chat template {file} is not valid Jinja at line {error.lineno}: {error.message}"
        ) from None
    return text
