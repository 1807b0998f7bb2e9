"""Keeping secrets out of logs, command lines and stored files."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ray_bpe.errors import ConfigError

_PASSWORD = re.compile("pass|pwd|secret", re.I)
_SECRET_KEY = re.compile(
    f"{_PASSWORD.pattern}|key|token|credential|connection_string|auth|header|cookie", re.I
)
_VARIABLE = re.compile(r"\$\{(\w+)\}")
# A password may hold "/" and "@". A bare user name is a token over HTTP, but not in Azure.
_USER_INFO = re.compile(r"(?<=://)[^/@\s:\[]*:(?!\d+/)\S*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")
# Values of gcsfs's `token` that name a way to log in.
_LOGIN_METHODS = ("anon", "cloud", "google_default", "cache", "browser")


def redact(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Hide the passwords and signatures of URLs, and the secret values of storage options."""
    for _, value in _secret_options(options or {}):
        text = text.replace(value, "***")
    return _QUERY.sub(r"\1?***", _USER_INFO.sub("***@", text))


def literal_secrets(options: Mapping[str, Any]) -> list[str]:
    """Return the names of storage options that hold a secret itself, not a `${VARIABLE}`."""
    return [key for key, value in _secret_options(options) if not _VARIABLE.fullmatch(value)]


def expand_variables(value: Any) -> Any:
    """Return storage options with each `${NAME}` replaced from the environment."""
    if isinstance(value, Mapping):
        return {key: expand_variables(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [expand_variables(item) for item in value]
    if not isinstance(value, str):
        return value
    try:
        return _VARIABLE.sub(lambda match: os.environ[match[1]], value)
    except KeyError as error:
        raise ConfigError(f"a storage option needs the variable {error}: set it") from None


def _secret_options(options: Mapping[str, Any], secret: bool = False) -> Iterator[tuple[str, str]]:
    for key, value in options.items():
        is_secret = secret or bool(_SECRET_KEY.search(str(key)))
        if isinstance(value, Mapping):
            yield from _secret_options(value, is_secret)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from _secret_options({key: item}, is_secret)
        elif type(value) is int and _PASSWORD.search(str(key)):  # as YAML reads digits
            yield key, str(value)
        elif not isinstance(value, str) or value in ("", *_LOGIN_METHODS):
            continue
        elif is_secret or redact(value) != value:
            yield key, value
