"""This module picks the reader of a segment's format, and imports only that one.

A new format is a module with one function like those below, a case here, its suffixes in
`files.py` and its name in `options.inputs.Format`. A reader of lines builds on `blocks.py` and
`records.py`, and a reader of Arrow data on `columns.py`.
"""

from collections.abc import Iterator, Sequence
from typing import assert_never

from ray_bpe.corpus.blocks import Cuts
from ray_bpe.corpus.reading import Reading
from ray_bpe.corpus.splits import Segment
from ray_bpe.corpus.text import read_text
from ray_bpe.corpus.totals import Batch, Totals
from ray_bpe.errors import ConfigError
from ray_bpe.options.filters import EACH
from ray_bpe.options.inputs import ReadOptions


def read_batches(
    segment: Segment,
    options: ReadOptions,
    cuts: Cuts,
    totals: Totals,
    record_limit: int | None = None,
    keep: Sequence[str] = (),
) -> Iterator[Batch]:
    """Yield a segment's documents, and raise before the end if its file has changed.

    A reader holds a few copies of its longest record. `record_limit` bounds that, in bytes.
    """
    if within_lists := [field for field in keep if EACH in field]:
        raise ConfigError(f"--keep {within_lists[0]!r} is within a list: keep the whole list")
    name, fields = str(segment.file.location), tuple(dict.fromkeys(keep))
    reading = Reading(name, options, totals, record_limit, fields, segment)
    match segment.file.format:
        case "text":
            return read_text(reading, cuts)
        case "jsonl":
            from ray_bpe.corpus.jsonl import read_jsonl

            return read_jsonl(reading)
        case "parquet":
            from ray_bpe.corpus.parquet import read_parquet

            return read_parquet(reading)
        case "arrow":
            from ray_bpe.corpus.arrow import read_arrow

            return read_arrow(reading)
        case "csv" | "tsv" | "unquoted-tsv":
            from ray_bpe.corpus.delimited import read_delimited

            return read_delimited(reading)
        case other:
            assert_never(other)
