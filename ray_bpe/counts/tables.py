"""A user's own table of words and counts, as Parquet, CSV or TSV. It is read a batch at a time."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_bpe import limits
from ray_bpe.corpus.delimited import SEPARATORS, rows_of
from ray_bpe.errors import InputError, RayBpeError
from ray_bpe.kernels.arrow import int64s_of, is_text, strings_of
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.kernels.utf8 import is_utf8
from ray_bpe.storage.drivers.base import stamp_of
from ray_bpe.storage.drivers.gcs import is_stored_gzipped
from ray_bpe.storage.exiting import delaying_exit
from ray_bpe.storage.location import Location
from ray_bpe.storage.streams import Stream, read_whole

_WORD_COLUMNS = ("word", "pretoken", "token")
_COUNT_COLUMNS = ("count", "frequency", "freq")
_PARQUET_NAME = re.compile(r".*\.(parquet|pq)(\.(gzip|snappy|zstd|br|lz4))?", re.DOTALL)
# pandas writes 50.0 and R writes 1e+06. But 1.000 may be a thousand, and 1.2E+11 was rounded.
_COUNT = re.compile(r"\+?(\d{1,19})(?:[.,](?!000$)0+)?|(\d)e\+(\d\d)")
_BATCH_ROWS, _BATCH_BYTES = 1 << 17, 4 << 20


def read_table(
    location: Location, encoding: str, stamp: str | None = None, record_limit: int | None = None
) -> Iterator[Counts]:
    """Read the words as they are, neither pretokenized nor trimmed, but for those that count 0.

    With a `stamp`, a file that is no longer that version raises `ChangedFileError`.
    """
    name = location.name.lower().partition("?")[0]
    is_parquet = bool(_PARQUET_NAME.fullmatch(name))
    if not (is_parquet or name.endswith((".csv", ".tsv"))):
        raise InputError(
            f"{location} is neither a folder from `ray-bpe count` nor a .parquet, .csv or .tsv "
            "table: check --counts"
        )
    with _open(location, stamp, in_order=not is_parquet) as file:
        if is_parquet:
            batches = _read_parquet(file, location)
        else:
            lines = _Lines(file, encoding, record_limit or limits.MAX_RECORD_BYTES, location)
            batches = _read_delimited(lines, name.endswith(".csv"), location)
        for counts in batches:
            lengths = counts.strings.lengths()
            if lengths.max(initial=0) > limits.MAX_PRETOKEN_BYTES:
                limit = limits.MAX_PRETOKEN_BYTES >> 20
                raise InputError(f"{location} has a word over the limit of {limit} MiB: divide it")
            yield counts.where((counts.counts > 0) & (lengths > 0))


def _open(location: Location, stamp: str | None, in_order: bool) -> IO[bytes]:
    info = location.info()
    if info is None or not info.get("size") or is_stored_gzipped(info):
        return io.BytesIO(read_whole(location, stamp))  # with no known size, it comes whole
    stream = Stream(location, info["size"], stamp=stamp_of(info) if stamp is None else stamp)
    if in_order:
        stream.expect([range(info["size"])])
    return stream


def _read_parquet(file: IO[bytes], location: Location) -> Iterator[Counts]:
    try:
        with delaying_exit():
            table = pq.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
        names = table.schema_arrow.names
        columns = [names[i] for i in _find_columns(names, location)]
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            fitting = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            rows = min(max(fitting, 1), _BATCH_ROWS)
            batches = table.iter_batches(rows, [index], columns, use_threads=False)
            while True:
                with delaying_exit():
                    batch = next(batches, None)
                if batch is None:
                    break
                yield _counts_of(batch[columns[0]], batch[columns[1]], location)
    except RayBpeError:  # ours are `OSError`s too
        raise
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{location} is not Parquet with whole counts ({error})") from None


def _counts_of(words: pa.Array, numbers: pa.Array, location: Location) -> Counts:
    numbers = numbers.cast(pa.int64())
    if not is_text(words.type) or words.null_count or not is_utf8(strings := strings_of(words)):
        raise InputError(f"the words of {location} must be UTF-8 text with no nulls: mend them")
    if numbers.null_count or int64s_of(numbers).min(initial=0) < 0:
        raise InputError(f"{location} has a null or negative count: remove its row")
    return Counts(strings, int64s_of(numbers))


class _Lines:
    """Yields lines to the parser, which would hold all the file after a quote that is left open."""

    def __init__(self, file: IO[bytes], encoding: str, limit: int, location: Location) -> None:
        self.row_length = 0  # in characters; the reader sets it back after each row
        self._text = io.TextIOWrapper(file, encoding, newline="")
        self._limit, self._location = limit, location

    def __iter__(self) -> Iterator[str]:
        try:
            while line := self._text.readline(self._limit + 1):
                self.row_length += len(line)
                if self.row_length > self._limit:
                    raise csv.Error(f"it is over the limit of {self._limit / 2**20:.3g} MiB")
                yield line
        except UnicodeError as error:
            cause, encoding = getattr(error, "reason", error), self._text.encoding
            raise InputError(
                f"{self._location} is not {encoding} ({cause}): set --encoding"
            ) from None


def _read_delimited(lines: _Lines, is_csv: bool, location: Location) -> Iterator[Counts]:
    """In TSV a quote is a character like any other, and is a common word."""
    separator, unread, reader = "," if is_csv else "\t", iter(lines), None
    try:
        opening = [next(unread, "").removeprefix("\ufeff")]
        while not opening[-1].strip() and (line := next(unread, "")):
            opening.append(line)
        opening += itertools.islice(unread, 1)  # the header may follow Excel's note
        if (found := _separator_of("".join(opening))) not in (None, separator):
            raise InputError(
                f"{location} has the separator {found!r}, and its name promises {separator!r}: "
                "save it with commas as .csv, or with tabs as .tsv"
            )
        reader = rows_of(itertools.chain(opening, unread), separator, is_quoted=is_csv)
        rows = (row for row in reader if "".join(row).strip())
        header: list[str] = next(rows, [])
        if "".join(header).startswith("sep="):  # Excel's note on the separator
            header = next(rows, [])
        word, count = _find_columns(header, location)
        words, numbers, size = list[str](), list[int](), 0
        for row in reader:
            size, lines.row_length = size + lines.row_length, 0
            if not "".join(row).strip():
                continue
            if len(row) != len(header):
                raise csv.Error(f"it has {len(row)} columns, not {len(header)}")
            words.append(row[word])
            numbers.append(_whole_number(row[count].strip()))
            if size >= _BATCH_BYTES or len(words) == _BATCH_ROWS:
                yield Counts(Strings.of_texts(words), np.array(numbers, np.int64))
                words, numbers, size = [], [], 0
        yield Counts(Strings.of_texts(words), np.array(numbers, np.int64))
    except csv.Error as error:
        raise InputError(
            f"cannot read {location} at line {reader.line_num if reader else 1} ({error}): mend "
            "that row, minding its quotes"
        ) from None


def _separator_of(text: str) -> str | None:
    """Return the separator that gives the header both of its columns. The words prove nothing."""
    lines = text[: 1 << 16].lstrip().splitlines()[:2]
    for line, separator in itertools.product(lines, SEPARATORS):
        if all(_matches(next(csv.reader([line], delimiter=separator), []))):
            return separator
    return None


def _whole_number(text: str) -> int:
    if len(text) < 19 and text.isdecimal():
        return int(text)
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
