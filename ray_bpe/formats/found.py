"""What a format's reader is handed: a tokenizer's files, and what the user says about them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from ray_bpe.errors import FormatError
from ray_bpe.formats.table import FORMATS, Features
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.storage.location import Location

ONLY_BY_LIBRARY = (
    "only the commands encode, decode, tokenize and eval take such a tokenizer, through its own "
    "library"
)


class Found(NamedTuple):
    """The files of one tokenizer."""

    format: str
    file: Location  # of a pair, the vocabulary
    merges: Location | None = None
    recipe: Recipe | None = None  # if the format stores none, and the files beside it show one

    def __str__(self) -> str:
        return f"{self.file} with {self.merges.name}" if self.merges else str(self.file)

    def stores(self, what: Features) -> bool:
        shown = Features.PATTERN if self.recipe else Features.NOTHING
        return what in FORMATS[self.format].features | shown

    def text(self) -> str:
        return read_text(self.file)

    def merges_text(self) -> str:
        return read_text(self.merges) if self.merges else ""


class Given(NamedTuple):
    """What the user says of a tokenizer whose format does not store it."""

    recipe: Recipe
    specials: Sequence[str] | None  # None if the user has not said
    special_ids: Mapping[str, int]


def read_text(file: Location) -> str:
    """Drop a byte-order mark, and read CRLF as LF: no format here holds a raw CR."""
    try:
        return file.read().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise FormatError(
            f"{file} is not UTF-8 text at byte {error.start}: check the path, or save it as UTF-8"
        ) from None


def beside(file: Location, name: str) -> Location:
    return file.at(file.path.removesuffix(file.name) + name)


@contextmanager
def errors_naming(file: object) -> Iterator[None]:
    """Put the file's name before the errors of the code that parses it, unless they name a file."""
    try:
        yield
    except FormatError as error:
        files = (file.file, file.merges) if isinstance(file, Found) else (file,)
        if str(error).startswith(tuple(map(str, filter(None, files)))):
            raise
        raise FormatError(f"{file}: {error}") from None
    except msgspec.DecodeError as error:
        raise FormatError(f"{file} is damaged, or is another kind of file: {error}") from None
