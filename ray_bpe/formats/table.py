"""The tokenizer formats. To add one, write its module and add a row here.

Locating, reading, converting, the trained folder and the command line all follow from the rows.
A row names its module as text, so that `--help` can list formats without loading them.
"""

from enum import Flag, auto
from pkgutil import resolve_name
from typing import Any, NamedTuple

from ray_bpe.errors import ConfigError


class Features(Flag):
    """What a format stores besides its tokens."""

    NOTHING = 0
    PATTERN = auto()  # or fixes it, as gob does
    RECIPE = auto()  # a normaliser, and several steps
    SPECIALS = auto()
    ADDED = auto()  # tokens that are kept whole but not special, and flags such as `lstrip`
    MISSING_BYTES = auto()  # a vocabulary that lacks some, and an id for unknown ones
    CONVENTIONS = auto()  # roles, templates and settings
    COUNTS = auto()
    PIECES = auto()  # a model of SentencePiece's kind
    ALL = PIECES | PATTERN | RECIPE | SPECIALS | ADDED | MISSING_BYTES | CONVENTIONS | COUNTS


class Format(NamedTuple):
    name: str
    module: str  # its `read` makes a `Model` of a `Found` and a `Given`
    features: Features
    named: str  # a regular expression for the name of its main file
    writer: str | None = "render"  # from an `Export` to each file's content, main file first
    files: tuple[str, ...] = ()  # what a trained tokenizer's folder has of it, main file first
    merges_name: str | None = None  # of a pair of files, the second; it may use groups of `named`
    suffix: str | None = None  # of a name that gets the main file alone
    keys: tuple[str, ...] = ()  # top-level JSON keys that tell it under any name
    opening: bytes | None = None  # a regular expression for the first bytes, which does so too

    def function(self, name: str) -> Any:
        return resolve_name(f"{__package__}.{self.module}:{name}")


_FFBPE_PAIR = Format(
    "ffbpe-gpt2",
    "ffbpe",
    Features.SPECIALS | Features.COUNTS,
    named=r"vocab\.(.*\[(?:byte|unicode)\])\.json",
    writer="render_gpt2",
    merges_name=r"merges.\1.txt",
)
# In order of preference, for a folder that holds several.
_ROWS = (
    Format(
        "ray-bpe",
        "native",
        Features.ALL,
        named=r"model\.json",
        files=("model.json",),
        suffix=".json",
        keys=("format", "version", "whole_words"),
    ),
    Format(
        "huggingface",
        "huggingface",
        Features.ALL & ~Features.COUNTS,
        named=r"tokenizer\.json",
        files=("tokenizer.json", "tokenizer_config.json"),
        suffix=".json",
        keys=("model", "pre_tokenizer"),
    ),
    Format(
        "tekken",
        "tekken",
        Features.PATTERN | Features.SPECIALS | Features.CONVENTIONS,
        named=r"tekken(?:_\w+)?\.json",
        writer=None,
        keys=("config", "vocab"),
    ),
    Format(
        "gpt2",
        "gpt2",
        Features.SPECIALS,
        named=r"vocab\.json",
        files=("vocab.json", "merges.txt"),
        merges_name="merges.txt",
    ),
    Format(
        "tiktoken",
        "tiktoken",
        Features.NOTHING,
        named=r".*\.tiktoken|(?:tokenizer|tiktoken)\.model",
        files=("tokenizer.tiktoken",),
        suffix=".tiktoken",
    ),
    _FFBPE_PAIR,
    _FFBPE_PAIR._replace(name="unitoken", writer="render_unitoken", keys=("{u0000}", "{xff}")),
    Format("gob", "gob", Features.PATTERN | Features.SPECIALS, named=r".*\.gob", suffix=".gob"),
    Format(
        "sentencepiece",
        "sentencepiece",
        Features.ALL & ~(Features.CONVENTIONS | Features.COUNTS),
        named=r".*\.(?:model(?:\.v\w+)?|spm)",
        files=("tokenizer.model", "tokenizer.vocab"),
        suffix=".model",
        opening=rb"\n[\x80-\xff]?[\0-\x7f]\n",  # the first piece: a tag, a length and a tag
    ),
)
FORMATS = {row.name: row for row in _ROWS}
WRITABLE = tuple(row.name for row in _ROWS if row.writer)


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ConfigError(f"the format {name!r} is unknown: use one of {', '.join(FORMATS)}")
    return FORMATS[name]
