"""The readers' output: batches of documents, and totals of what was read, skipped or replaced."""

from itertools import starmap
from typing import Any, NamedTuple

import msgspec
from msgspec import field

from ray_bpe.errors import InputError
from ray_bpe.kernels.strings import Strings
from ray_bpe.logs import log, plural

BAD_TEXT_REMEDY = "set --encoding if it is not UTF-8, or pass --on-invalid replace or skip"


class Batch(NamedTuple):
    documents: Strings  # valid UTF-8
    continues: bool = False  # whether its first text goes on from an earlier batch
    kept: Any = None  # the fields of `--keep`: a `pyarrow.RecordBatch` with a row a document
    # These two are there only if the reader was asked to number its documents.
    rows: Any = None  # of each, from 0: within the file for Parquet, and else within the segment
    file: str = ""  # its name, which may be that of an archive's member


class TextBatch(Batch):
    """A batch of plain text, where special tokens always divide documents."""


class Totals(msgspec.Struct, omit_defaults=True):
    """A stored part is named by a digest that includes this, so its spelling must never change.

    msgspec always writes the fields that `int` or a lambda makes. Any new field needs a plain
    default or `dict`, so that it is left out until it is used.
    """

    bytes: int = field(default_factory=int)  # of text, without special tokens
    documents: int = field(default_factory=int)
    empty_records: int = field(default_factory=int)  # blank lines, and null or empty text
    replaced_bytes: int = field(default_factory=int)
    skipped_bytes: int = field(default_factory=int)  # invalid bytes of plain text
    replaced_records: int = field(default_factory=int)
    skipped_records: int = field(default_factory=int)
    damaged_files: int = field(default_factory=int)  # read up to the damage
    first_problem: str | None = field(default_factory=lambda: None)
    skipped_batches: int = 0  # damaged record batches of Arrow files
    filtered_records: int = 0  # left out by `where`
    records_with_field: dict[str, int] = field(default_factory=dict)  # of `optional_fields`

    def __add__(self, other: "Totals") -> "Totals":
        pairs = zip(*map(msgspec.structs.astuple, (self, other)), strict=True)
        return Totals(*starmap(_sum, pairs))

    def losses(self) -> str:
        names = ["replaced_bytes", "skipped_bytes", "replaced_records", "skipped_records"]
        names += ["skipped_batches", "damaged_files"]
        counts = {name: getattr(self, name) for name in names}
        return ", ".join(f"{name.replace('_', ' ')}: {n:,}" for name, n in counts.items() if n)


def check_totals(name: str, totals: Totals) -> None:
    """Refuse a source with no text, and tell of what was filtered, skipped or replaced."""
    whole = "the corpus" if name == "default" else f"the source {name!r}"
    if unknown := [key for key, records in totals.records_with_field.items() if not records]:
        raise InputError(
            f"no record of {whole} has the field {unknown[0]!r}: check `where` and --text-field"
        )
    filtered = plural(totals.filtered_records, "record")
    if totals.bytes == 0 and totals.filtered_records:
        also = f" ({totals.first_problem})" if totals.first_problem else ""
        raise InputError(
            f"the filter leaves {whole} no text, and takes out {filtered}{also}: check `where`"
        )
    if totals.bytes == 0:
        cause = totals.first_problem or "it holds only empty records or special tokens"
        raise InputError(f"{whole} has no text ({cause}): check the inputs and --text-field")
    if totals.filtered_records:
        log.info("The filter took %s out of %s.", filtered, whole)
    if totals.first_problem:
        log.warning("In %s, %s. For one, %s.", whole, totals.losses(), totals.first_problem)


def _sum(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return {key: first.get(key, 0) + second.get(key, 0) for key in sorted(first | second)}
    return first + second if isinstance(first, int) else first or second
