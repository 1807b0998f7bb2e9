"""A user's own table of words and counts, as Parquet, CSV or TSV."""

import io
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ray_bpe import limits
from ray_bpe.arrow import int64s_of, is_text, is_utf8, strings_of
from ray_bpe.errors import InputError
from ray_bpe.storage import Location
from ray_bpe.strings import Counts

_WORD_COLUMNS = ("word", "pretoken", "token")
_COUNT_COLUMNS = ("count", "frequency", "freq")


def read_table(location: Location) -> Counts:
    """Words are taken as they are: nothing splits them. Rows that count 0 are left out."""
    words, numbers = _columns(_parse(location), location)
    if not is_text(words.type):
        raise InputError(f"the words of {location} are {words.type}: store them as text")
    if words.null_count or numbers.null_count:
        raise InputError(f"{location} has a row with a null word or count: remove it")
    try:
        numbers = pc.utf8_trim_whitespace(numbers) if numbers.type == pa.string() else numbers
        counts = Counts(strings_of(words), int64s_of(numbers.cast(pa.int64())))
    except pa.ArrowException as error:
        raise InputError(f"the counts of {location} must be whole numbers: {error}") from None
    if counts.counts.min(initial=0) < 0:
        row = int(counts.counts.argmin())
        raise InputError(f"{location} has a negative count for {words[row].as_py()!r}: remove it")
    if not is_utf8(counts.strings):
        raise InputError(f"{location} has a word that is not valid UTF-8: save it as UTF-8")
    if counts.strings.lengths().max(initial=0) > limits.MAX_PRETOKEN_BYTES:
        limit = limits.MAX_PRETOKEN_BYTES >> 20
        raise InputError(f"{location} has a word over the limit of {limit} MiB: divide it")
    return counts.where((counts.counts > 0) & (counts.strings.lengths() > 0))


def weighted_bytes(counts: Counts) -> int:
    """Exact, however large."""
    return int(np.dot(counts.counts.astype(object), counts.strings.lengths().astype(object)))


def _parse(location: Location) -> Any:
    suffix = location.name.lower().rpartition(".")[2]
    if suffix not in ("parquet", "pq", "csv", "tsv"):
        raise InputError(
            f"{location} is neither a folder from `ray-bpe count` nor a .parquet, .csv or .tsv "
            "table: check --counts"
        )
    data = location.read()
    try:
        if suffix in ("parquet", "pq"):
            return pq.ParquetFile(pa.BufferReader(data)).read()
        # In TSV a quote is a character like any other, and is a common word.
        layout = pyarrow.csv.ParseOptions(newlines_in_values=True)
        if suffix == "tsv":
            layout = pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False)
        names = pyarrow.csv.open_csv(io.BytesIO(data), parse_options=layout).schema.names
        # Left to itself, the reader makes a number of "007" and a null of "NA".
        as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        return pyarrow.csv.read_csv(io.BytesIO(data), parse_options=layout, convert_options=as_text)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"cannot read {location} ({error}): it must be Parquet, or UTF-8 with a header line "
            "and commas (.csv) or tabs (.tsv) between its columns"
        ) from None


def _columns(table: Any, location: Location) -> tuple[Any, ...]:
    names = [name.strip().lower() for name in table.column_names]
    matches = [
        [i for i, name in enumerate(names) if name in wanted]
        for wanted in (_WORD_COLUMNS, _COUNT_COLUMNS)
    ]
    if any(len(found) != 1 for found in matches):
        raise InputError(
            f"{location} needs one column named 'word' and one named 'count' (its columns: "
            f"{', '.join(map(repr, table.column_names))}): check its header line and separator"
        )
    return tuple(table.column(found[0]).combine_chunks() for found in matches)
