"""The names of the files that runs write, so that no folder or glob takes them for a corpus."""

import functools
import re
from collections.abc import Callable, Container
from typing import NamedTuple

from ray_bpe.errors import PassingStorageError, StorageError
from ray_bpe.storage.location import Location

STATUS_FILE = "_status.json"
_OPENING = b'{\n "format": "ray_bpe.'  # of each of our JSON files
# How the files start that may have any name: those, a `tokenizer.json`, and the page of `eval`.
OWN_OPENING = (
    re.escape(_OPENING) + rb'|\{\s*"version": ?"1\.0",\s*"truncation":'
    rb"|\s*<!doctype html>.{0,400}<title>Tokenizer evaluation</title>"
)
# `convert` leaves no record, so a file that `formats/table.py` names shows its folder.
_CONVERTED = re.compile(
    r"tokenizer(?:_config)?\.json|tokenizer\.(?:model|vocab)|.*\.(?:tiktoken|gob)"
    r"|(?:vocab|merges)\..*\[(?:byte|unicode)\]\.(?:json|txt)"
)
_WITH_A_VOCABULARY = ("tokenizer.json", "vocab.json", "merges.txt")


class Kind(NamedTuple):
    """A kind of folder. Its paths are regular expressions, and start below the folder."""

    files: str
    folders: str
    records: tuple[str, ...]  # a folder that has one of these is of this kind

    def below(self, folder: Location) -> str:
        """Return a regular expression for the URLs of such files."""
        return f"{re.escape(str(folder / ''))}(?:{self.files}|{STATUS_FILE})"


# We write none of these, but transformers prefers them to what `tokenizer_config.json` says.
OVERRIDING = (
    r"chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
    r"|special_tokens_map\.json|added_tokens\.json"
)
TOKENIZER = Kind(
    r"(?:model|tokenizer|tokenizer_config|vocab|id_map|new_tokens|run)\.json|merges\.txt"
    rf"|tokenizer\.(?:tiktoken|model|vocab)|removed_tokens\.tsv|{OVERRIDING}",
    "additional_chat_templates",
    ("run.json", "model.json"),
)
COUNTS = Kind(
    r"_counts\.json|counts/[^/]+-[0-9a-f]{16}/[^/.][^/]*",
    r"counts(?:/[^/]+-[0-9a-f]{16})?",
    ("_counts.json", STATUS_FILE),
)
CHECKPOINT = COUNTS._replace(
    files=rf"(?:superwords/)?(?:{COUNTS.files}|merges/\w+\.json|sums/part-\w+\.parquet)"
)
_SHARD = r"shard-\d+-\d+(?:-train)?"
SHARDS = Kind(
    r"_?manifest\.json|blend\.json|_receipts/\w+\.(?:json|part)|(?:train/|validation/)?"
    rf"(?:blend\.txt|{_SHARD}\."
    r"(?:bin|idx|(?:provenance\.)?parquet|ds(?:\.index|\.metadata|\.loss)?))",
    "_receipts|train|validation",
    ("manifest.json", "_manifest.json", "_receipts/claim.json"),
)
_ENDINGS = {
    kind: re.compile(f"/(?:{kind.files}|{STATUS_FILE})$")
    for kind in (TOKENIZER, CHECKPOINT, SHARDS)
}
_ANY_ENDING = re.compile(f"/(?:{TOKENIZER.files}|{CHECKPOINT.files}|{SHARDS.files}|{STATUS_FILE})$")


def own_file_test(urls: str | None) -> Callable[[Location, Container[str]], bool]:
    """Make a test for the files of any run's folder, and for `urls`, which this run will write.

    The test takes a file, and the paths that were listed with it.
    """
    is_planned, is_record = re.compile(urls or "(?!)").fullmatch, functools.cache(_is_record)

    def is_own(file: Location, listed: Container[str]) -> bool:
        if is_planned(str(file)) or is_converted(file):
            return True
        if not _ANY_ENDING.search(file.path):
            return False
        if ending := _ENDINGS[TOKENIZER].search(file.path):
            folder = file.path[: ending.start()]
            is_fast, *pair = (f"{folder}/{name}" in listed for name in _WITH_A_VOCABULARY)
            if is_fast or all(pair):
                return True
        return any(
            is_record(file.at(file.path[: ending.start()]) / record)
            for kind, pattern in _ENDINGS.items()
            if (ending := pattern.search(file.path))
            for record in kind.records
        )

    return is_own


def is_converted(file: Location) -> bool:
    return bool(_CONVERTED.fullmatch(file.name))


def is_shard_to_read(file: Location, urls: str | None) -> bool:
    """Token shards may keep their text. They are a corpus where nothing else is meant."""
    is_shard = re.fullmatch(rf"{_SHARD}\.parquet", file.name)
    return bool(is_shard) and not re.fullmatch(urls or "(?!)", str(file))


def _is_record(file: Location) -> bool:
    try:
        return file.start_if_present(len(_OPENING)) == _OPENING
    except PassingStorageError:
        raise
    except StorageError:  # a store may refuse to say whether a file is there
        return False
