"""Chat templates, which are Jinja as transformers sets it up."""

import re

import jinja2.sandbox

from ray_bpe.errors import ConfigError
from ray_bpe.formats.found import read_text
from ray_bpe.storage.location import Location

# transformers adds this pair of tags to Jinja, to mark what the assistant says.
_GENERATION_TAG = re.compile(r"{%[-+]?\s*(?:end)?generation\s*[-+]?%}")


def chat_environment() -> jinja2.Environment:
    """A template may be a stranger's, so it runs in a sandbox."""
    return jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )


def without_generation_tags(template: str) -> str:
    return _GENERATION_TAG.sub("", template)


def read_chat_template(file: Location) -> str:
    text = read_text(file)
    if not text.strip():
        raise ConfigError(f"the chat template {file} is empty: check the path")
    try:
        chat_environment().parse(without_generation_tags(text))
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"the chat template {file} is not valid Jinja at line {error.lineno}: {error.message}"
        ) from None
    return text
