"""Our JSON files, each of which names its format and version."""

import hashlib
from typing import Any, TypeVar

import msgspec

from ray_bpe.errors import FormatError
from ray_bpe.logs import log
from ray_bpe.storage.location import Location

T = TypeVar("T")


class NewerFormatError(FormatError):
    """A later release wrote the file. Unlike a damaged file, it must not be replaced."""


class _Header(msgspec.Struct):
    format: str
    version: int


def dump(name: str, version: int, body: Any) -> bytes:
    document = {"format": f"ray_bpe.{name}", "version": version, **msgspec.to_builtins(body)}
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def parse(name: str, version: int, data: bytes, kind: type[T], source: object) -> T:
    """Parse a file of this version or an older one. `source` names the file in errors."""
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format != f"ray_bpe.{name}":
            raise FormatError(f"{source} holds {header.format!r}, not ray_bpe.{name}")
        if header.version > version:
            raise NewerFormatError(
                f"{source} has format version {header.version}, and this release reads up to "
                f"{version}: upgrade ray-bpe"
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"{source} is damaged, or is no ray_bpe {name} file: {error}") from None


def read_if_sound(file: Location, name: str, version: int, kind: type[T]) -> T | None:
    """Return None for a file that is absent or damaged, where its work can be done again."""
    try:
        data = file.read_if_present()
        return None if data is None else parse(name, version, data, kind, file)
    except NewerFormatError:
        raise
    except FormatError as error:
        log.info("%s.", error)
        return None


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="deterministic")).hexdigest()[:16]
