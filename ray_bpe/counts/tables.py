"""A user's own table of words and counts, as Parquet, CSV or TSV."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_bpe import limits
from ray_bpe.corpus.delimited import SEPARATORS, rows_of
from ray_bpe.errors import InputError
from ray_bpe.kernels.arrow import int64s_of, is_text, strings_of
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.kernels.utf8 import is_utf8
from ray_bpe.storage.location import Location
from ray_bpe.storage.streams import read_whole

_WORD_COLUMNS = ("word", "pretoken", "token")
_COUNT_COLUMNS = ("count", "frequency", "freq")
_PARQUET_NAME = re.compile(r".*\.(parquet|pq)(\.(gzip|snappy|zstd|br|lz4))?", re.DOTALL)
# pandas writes 50.0 and R writes 1e+06. But 1.000 may be a thousand, and 1.2E+11 was rounded.
_COUNT = re.compile(r"\+?(\d{1,19})(?:[.,](?!000$)0+)?|(\d)e\+(\d\d)")


def read_table(location: Location, encoding: str, stamp: str | None = None) -> Counts:
    """Read the words as they are, neither pretokenized nor trimmed, but for those that count 0.

    With a `stamp`, a file that is no longer that version raises `ChangedFileError`.
    """
    name = location.name.lower().partition("?")[0]
    if _PARQUET_NAME.fullmatch(name):
        counts = _read_parquet(read_whole(location, stamp), location)
    elif name.endswith((".csv", ".tsv")):
        text = _decode(read_whole(location, stamp), encoding, location)
        rows = list(_read_rows(text, name.endswith(".csv"), location))
        words = Strings.of_texts(word for word, _ in rows)
        counts = Counts(words, np.array([count for _, count in rows], np.int64))
    else:
        raise InputError(
            f"{location} is neither a folder from `ray-bpe count` nor a .parquet, .csv or .tsv "
            "table: check --counts"
        )
    lengths = counts.strings.lengths()
    if lengths.max(initial=0) > limits.MAX_PRETOKEN_BYTES:
        limit = limits.MAX_PRETOKEN_BYTES >> 20
        raise InputError(f"{location} has a word over the limit of {limit} MiB: divide it")
    return counts.where((counts.counts > 0) & (lengths > 0))


def _read_parquet(data: bytes, location: Location) -> Counts:
    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        columns = _find_columns(table.column_names, location)
        words, numbers = (table.column(i).combine_chunks() for i in columns)
        numbers = numbers.cast(pa.int64())
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{location} is not Parquet with whole counts ({error})") from None
    if not is_text(words.type) or words.null_count or not is_utf8(strings := strings_of(words)):
        raise InputError(f"the words of {location} must be UTF-8 text with no nulls: mend them")
    if numbers.null_count or int64s_of(numbers).min(initial=0) < 0:
        raise InputError(f"{location} has a null or negative count: remove its row")
    return Counts(strings, int64s_of(numbers))


def _decode(data: bytes, encoding: str, location: Location) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(f"{location} is not {encoding} ({error}): set --encoding") from None


def _read_rows(text: str, is_csv: bool, location: Location) -> Iterator[tuple[str, int]]:
    """In TSV a quote is a character like any other, and is a common word."""
    separator = "," if is_csv else "\t"
    if (found := _separator_of(text)) not in (None, separator):
        raise InputError(
            f"{location} has the separator {found!r}, and its name promises {separator!r}: save "
            "it with commas as .csv, or with tabs as .tsv"
        )
    reader = rows_of(io.StringIO(text, newline=""), separator, is_quoted=is_csv)
    rows = (row for row in reader if "".join(row).strip())
    try:
        header: list[str] = next(rows, [])
        if "".join(header).startswith("sep="):  # Excel's note on the separator
            header = next(rows, [])
        word, count = _find_columns(header, location)
        for row in rows:
            if len(row) != len(header):
                raise csv.Error(f"it has {len(row)} columns, not {len(header)}")
            yield row[word], _whole_number(row[count].strip())
    except csv.Error as error:
        raise InputError(
            f"cannot read {location} at line {reader.line_num} ({error}): mend that row, minding "
            "its quotes"
        ) from None


def _separator_of(text: str) -> str | None:
    """Return the separator that gives the header both of its columns. The words prove nothing."""
    lines = text[: 1 << 16].lstrip().splitlines()[:2]
    for line, separator in itertools.product(lines, SEPARATORS):
        if all(_matches(next(csv.reader([line], delimiter=separator), []))):
            return separator
    return None


def _whole_number(text: str) -> int:
    if match := _COUNT.fullmatch(text):
        number: int = int(match[1]) if match[1] else int(match[2]) * 10 ** int(match[3])
        if number < 2**63:
            return number
    raise csv.Error(f"the count {text!r} is negative or not a plain whole number")


def _matches(header: Sequence[str]) -> list[list[int]]:
    """Return the columns that may hold the words, and those that may hold the counts."""
    names = [name.strip().lower() for name in header]
    return [
        [i for i, name in enumerate(names) if name in wanted]
        for wanted in (_WORD_COLUMNS, _COUNT_COLUMNS)
    ]


def _find_columns(header: Sequence[str], location: Location) -> list[int]:
    matches = _matches(header)
    if any(len(found) != 1 for found in matches):
        raise InputError(
            f"{location} needs one column named 'word' and one named 'count' (its columns: "
            f"{', '.join(map(repr, header))}): check its header line and separator"
        )
    return [found[0] for found in matches]
