"""Documents from Arrow record batches: fields such as `messages[].content`, filtered by `where`.

Nothing here depends on how a table is stored, so Parquet, Arrow files and datasets all use it.
"""

import math
from collections.abc import Iterator
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ray_bpe.corpus.blocks import BLOCK_BYTES
from ray_bpe.corpus.chats import TOOLS_FIELD, ChatReading, chat_document
from ray_bpe.corpus.context import ReadContext
from ray_bpe.corpus.files import NoColumnError
from ray_bpe.corpus.totals import Batch
from ray_bpe.errors import InputError
from ray_bpe.jit import Int64s
from ray_bpe.kernels.arrow import is_text, number_array, strings_of
from ray_bpe.kernels.strings import Strings, offsets_of
from ray_bpe.kernels.utf8 import is_utf8
from ray_bpe.logs import size_text
from ray_bpe.settings.filters import EACH, KINDS, MISMATCH_REMEDY, Condition, conditions_of
from ray_bpe.tokenizer.model import text_of

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
# What is unpacked at once is held once, and a record in several copies. So it may be this many.
_RECORD_LIMITS_AT_ONCE = 4


class Column(NamedTuple):
    name: str
    steps: tuple[str | None, ...]  # the names that lead to it, with None to enter a list
    kind: Any
    leaves: range  # the numbers of the Parquet columns that store it

    def values(self, rows: Any) -> tuple[Any, Int64s]:
        """Return its values in a record batch, and the row that each is from."""
        values, owners = rows.column(self.steps[0]), np.arange(len(rows))
        for step in self.steps[1:]:
            if step is None:
                owners = owners.repeat(values.value_lengths().fill_null(0).to_numpy())
                values = values.flatten()
            else:
                values = values.flatten()[values.type.get_field_index(step)]
        return values, owners


class Schema:
    def __init__(self, schema: Any, name: str) -> None:
        """`name` is that of the file, for messages."""
        self._name, numbers = name, count()
        self._columns = [c for f in schema for c in _within(f.name, (f.name,), f.type, numbers)]

    def has(self, field: str) -> bool:
        return any(column.name == field for column in self._columns)

    def find(self, field: str, setting: str) -> Column:
        """A name with dots in it wins over the nested path that it spells."""
        named = [column for column in self._columns if column.name == field]
        if not named:
            # pyarrow would read an unknown column as no rows.
            raise NoColumnError(
                f"{self._name} has no column {field!r} (its columns: {self.names_within('')}): "
                f"check {setting}"
            )
        found = min(named, key=lambda column: len(column.steps))
        for other in self._columns:
            leads_there = found.steps[: len(other.steps)] == other.steps
            if leads_there and found.leaves.start not in other.leaves and other.leaves:
                raise InputError(f"{self._name} has two columns {other.name!r}: rename one")
        return found

    def names_within(self, prefix: str) -> str:
        """List the innermost columns whose names begin so."""
        innermost = (c for c in self._columns if not isinstance(c.kind, (pa.StructType, *_LISTS)))
        return ", ".join(repr(c.name) for c in innermost if c.name.startswith(prefix))


def plain_type(kind: Any) -> Any:
    """Return the type of the same values without dictionaries or views, at any depth."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.StructType):
        return pa.struct([field.with_type(plain_type(field.type)) for field in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType):
        make = pa.list_ if isinstance(kind, pa.ListType) else pa.large_list
        return make(kind.value_field.with_type(plain_type(kind.value_type)))
    if kind == pa.string_view():
        return pa.large_string()
    return pa.large_binary() if kind == pa.binary_view() else kind


def _within(
    name: str, steps: tuple[str | None, ...], kind: Any, numbers: Iterator[int]
) -> list[Column]:
    """Return a column and all within it. Parquet numbers the innermost in this order."""
    inner: list[Column] = []
    if isinstance(kind, pa.StructType):
        for field in kind:
            inner += _within(f"{name}.{field.name}", (*steps, field.name), field.type, numbers)
    elif isinstance(kind, _LISTS) and not isinstance(kind, pa.MapType):
        inner = _within(name + EACH, (*steps, None), kind.value_type, numbers)
    own = [next(numbers) for _ in range(0 if inner else _leaf_count(kind))]
    leaves = own or [leaf for column in inner for leaf in column.leaves]
    return [Column(name, steps, kind, range(min(leaves), max(leaves) + 1)), *inner]


def _leaf_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(index).type) for index in range(kind.num_fields)) or 1


class Columns:
    """The columns that the settings name. Making one checks them against the schema."""

    def __init__(self, schema: Any, context: ReadContext) -> None:
        """`schema` is Arrow's, or a `Schema` of it."""
        schema = schema if isinstance(schema, Schema) else Schema(schema, context.name)
        options = context.options
        self._context, self._optional_fields = context, options.optional_fields
        self._are_chats = isinstance(options, ChatReading)
        if self._are_chats:
            fields = [*options.text_fields, *filter(schema.has, [TOOLS_FIELD])]
            self._texts = [schema.find(field, "--chat-field") for field in fields]
        else:
            self._texts = [_text_column(schema, field, context) for field in options.text_fields]
        self._partition = {k: v for k, v in context.partition.items() if not schema.has(k)}
        self._kept = [schema.find(f, "--keep") for f in context.keep if f not in self._partition]
        self.filters = [
            ColumnFilter(condition, schema.find(condition.field, "`where`"), context.name)
            for condition in conditions_of(options.where)
            if condition.field not in self._partition
        ]
        needed = [*self._texts, *self._kept, *(test.column for test in self.filters)]
        self.are_all_dictionaries = all(pa.types.is_dictionary(c.kind) for c in needed)
        # What must be read: the numbers of the Parquet columns, and the outermost names.
        self.leaves = sorted({leaf for column in needed for leaf in column.leaves})
        self.names = list(dict.fromkeys(str(column.steps[0]) for column in needed))

    def rule_out(self, count: int) -> None:
        """Account for rows that cannot pass the filter, and are not read."""
        self._note_fields(count)
        self._context.totals.filtered_records += count

    def batches(self, rows: Any, first_row: int, whole: str = "") -> Iterator[Batch]:
        """Yield about a block of text at a time. Messages say "row `first_row` `whole`"."""
        self._note_fields(len(rows))
        for start, end in pairwise(self._block_bounds(rows)):
            block = rows[start:end]
            passes = None
            if self.filters:
                passes = np.logical_and.reduce([test.passes(block) for test in self.filters])
                self._context.totals.filtered_records += len(block) - int(passes.sum())
            if self._are_chats:
                documents, owners = self._chats(block, passes, first_row + start, whole)
            else:
                documents, owners = self._documents(block)
                if passes is not None:
                    documents, owners = _chosen(documents, owners, np.flatnonzero(passes[owners]))
            documents, owners = self._checked(documents, owners, first_row + start, whole)
            numbers = first_row + start + owners if self._context.is_numbered else None
            yield Batch(documents, kept=self._kept_of(block, owners), rows=numbers)

    def _chats(self, rows: Any, passes: Any, first_row: int, whole: str) -> tuple[Strings, Int64s]:
        messages, *tools = (column.values(rows)[0].to_pylist() for column in self._texts)
        documents = {}
        for row in range(len(rows)) if passes is None else np.flatnonzero(passes).tolist():
            try:
                documents[row] = chat_document(messages[row], tools[0][row] if tools else None)
            except ValueError as error:
                problem = f"{self._context.name}, row {first_row + row}{whole}, {error}"
                self._context.tolerate(problem, "mend it, or pass --on-invalid skip")
                self._context.totals.skipped_records += 1
        return Strings.of(documents.values()), np.fromiter(documents, np.int64)

    def _note_fields(self, rows: int) -> None:
        found = self._context.totals.records_with_field
        for field in self._optional_fields:
            found[field] = found.get(field, 0) + rows

    def _block_bounds(self, rows: Any) -> list[int]:
        """A dictionary of a few kilobytes can stand for gigabytes, so its values are measured."""
        is_plain = all(plain_type(c.kind) == c.kind for c in (*self._texts, *self._kept))
        if is_plain and rows.get_total_buffer_size() < 2 * BLOCK_BYTES:
            return [0, len(rows)]
        sizes = np.ones(len(rows))
        for column in (*self._texts, *self._kept):
            if is_text(column.kind):
                values, owners = column.values(rows)
                sizes += np.bincount(owners, _lengths(values), len(rows))
            elif self._are_chats and column in self._texts:
                sizes += column.values(rows)[0].nbytes / max(len(rows), 1)
        blocks = offsets_of(sizes.astype(np.int64))[:-1] // BLOCK_BYTES
        return [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist(), len(rows)]

    def _documents(self, rows: Any) -> tuple[Strings, Int64s]:
        """Return the documents, and the row of each. Those of a row go in the fields' order."""
        found = [column.values(rows) for column in self._texts]
        if len(found) == 1:
            return _strings(found[0][0]), found[0][1]
        values = pa.concat_arrays([values.cast(pa.large_binary()) for values, _ in found])
        owners = np.concatenate([owners for _, owners in found])
        return _chosen(_strings(values), owners, np.argsort(owners, kind="stable"))

    def _checked(
        self, documents: Strings, owners: Int64s, first_row: int, whole: str
    ) -> tuple[Strings, Int64s]:
        context, lengths = self._context, documents.lengths()
        context.totals.empty_records += int(np.count_nonzero(lengths == 0))
        if lengths.max(initial=0) > context.limit:
            row = first_row + owners[lengths.argmax()]
            context.refuse(f", row {row}{whole}, is over", "divide it")
        if is_utf8(documents):
            return documents, owners
        values = documents.to_list()
        is_valid = np.array([text_of(value) is not None for value in values])
        row, invalid = first_row + owners[is_valid.argmin()], int((~is_valid).sum())
        problem = f"{context.name}, row {row}{whole}, is not valid UTF-8"
        context.tolerate(problem, "pass --on-invalid replace or skip")
        if context.options.on_invalid == "skip":
            context.totals.skipped_records += invalid
            return _chosen(documents, owners, np.flatnonzero(is_valid))
        context.totals.replaced_records += invalid
        return Strings.of_texts(value.decode(errors="replace") for value in values), owners

    def _kept_of(self, rows: Any, owners: Int64s) -> Any:
        if not (keep := self._context.keep):
            return None
        columns = {c.name: c.values(rows)[0].cast(plain_type(c.kind)) for c in self._kept}
        for field, value in self._partition.items():
            columns[field] = pa.repeat(pa.scalar(value, pa.string()), len(rows))
        return pa.record_batch({field: columns[field] for field in keep}).take(number_array(owners))


class ColumnFilter:
    """Applies a condition of `where` to an Arrow column, and to Parquet's statistics."""

    def __init__(self, condition: Condition, column: Column, file_name: str) -> None:
        self.column, self._kind, self._file_name = column, plain_type(column.kind), file_name
        try:
            if condition.kind and not pa.types.is_null(self._kind):
                condition = condition._replace(values=frozenset(self._translated(condition)))
        except (pa.ArrowException, TypeError):
            problem = condition.mismatch(self._kind)
            raise InputError(f"{file_name} {problem}: {MISMATCH_REMEDY}") from None
        self._condition = condition

    def passes(self, rows: Any) -> NDArray[np.bool_]:
        values = self.column.values(rows)[0]
        if self._condition.kind is None:
            is_null = values.is_null().to_numpy(zero_copy_only=False)
            return np.asarray(is_null == self._condition.holds(None))
        listed = self._comparable(values)
        if (odd := self._odd_text(listed)) is not None:
            problem = self._condition.mismatch(f"{odd!r:.40}")
            raise InputError(f"{self._file_name} {problem}: {MISMATCH_REMEDY}")
        return np.fromiter(map(self._condition.holds, listed), bool, len(listed))

    def may_pass(self, row_group: Any) -> bool:
        """Say whether the statistics of a Parquet row group leave room for a row that passes."""
        condition, stats = self._condition, row_group.column(self.column.leaves[0]).statistics
        if stats is None or self._kind.num_fields or not stats.has_null_count:
            return True
        if stats.null_count and condition.holds(None):
            return True
        if stats.null_count == row_group.num_rows:
            return False
        if condition.kind is None:
            return not condition.holds(None)
        # Statistics leave out NaN, which is unlike any value.
        if not stats.has_min_max or (pa.types.is_floating(self._kind) and condition.test == "not"):
            return True
        try:
            ends = self._comparable(pa.array([stats.min, stats.max], self._kind))
        except (pa.ArrowException, ValueError, OverflowError):  # such as text cut in a character
            return True
        has_nan = any(isinstance(end, float) and math.isnan(end) for end in ends)
        return has_nan or self._odd_text(ends) is not None or condition.may_hold_between(*ends)

    def _odd_text(self, values: list[Any]) -> str | None:
        """Return a text that cannot be compared. Any other type was checked with the schema."""
        texts = set(values) if is_text(self._kind) else ()
        return min((text for text in texts if not self._condition.can_compare(text)), default=None)

    def _translated(self, condition: Condition) -> list[Any]:
        """Return a condition's values as `_comparable` would give them, were they in the column."""
        kind, values = self._kind, list(condition.values)
        if condition.kind != _kind_of(kind):
            raise TypeError(kind)
        if pa.types.is_timestamp(kind):
            return self._comparable(pa.concat_arrays([_instant(value, kind) for value in values]))
        if pa.types.is_date(kind):
            return self._comparable(pa.array(values, pa.string()).cast(kind))
        if pa.types.is_floating(kind):  # so that a float32 that prints as 0.9 is at least 0.9
            doubles = [value if value is None else float(value) for value in values]
            return self._comparable(pa.array(doubles, pa.float64()).cast(kind))
        return values

    def _comparable(self, values: Any) -> list[Any]:
        kind = self._kind
        if pa.types.is_temporal(kind):
            values = values.cast(kind).view(pa.int64() if kind.bit_width == 64 else pa.int32())
        elif pa.types.is_floating(kind):
            values = values.cast(pa.float64())
        elif pa.types.is_decimal(kind):
            values = values.cast(pa.string()).cast(pa.float64())  # rounded as Python would
        elif is_text(kind):
            listed = values.cast(pa.large_binary()).to_pylist()
            return [v if v is None else v.decode(errors="surrogateescape") for v in listed]
        return list(values.to_pylist())


def check_held_size(size: int, what: str, remedy: str, context: ReadContext) -> None:
    """Refuse a page or a record batch that memory cannot hold, before it is read."""
    if context.record_limit and size > (limit := _RECORD_LIMITS_AT_ONCE * context.record_limit):
        raise InputError(
            f"{context.name} has {what} of {size_text(size)}, over the limit of "
            f"{size_text(limit)}: raise --worker-memory, or {remedy}"
        )


def _text_column(schema: Schema, field: str, context: ReadContext) -> Column:
    column = schema.find(field, "--text-field")
    if not is_text(column.kind):
        inner = schema.names_within(field) if column.kind.num_fields else ""
        raise InputError(
            f"the column {field!r} of {context.name} holds {column.kind}, not text: set "
            f"--text-field{inner and f' to one of {inner}'}"
        )
    return column


def _chosen(documents: Strings, owners: Int64s, indices: NDArray[Any]) -> tuple[Strings, Int64s]:
    return documents.take(indices.astype(np.int32)), owners[indices]


def _strings(values: Any) -> Strings:
    """A null is an empty document."""
    if pa.types.is_dictionary(values.type) or values.null_count:
        values = values.cast(pa.large_binary())
    return strings_of(values.fill_null(b"") if values.null_count else values)


def _lengths(values: Any) -> Any:
    if not pa.types.is_dictionary(values.type):
        return _strings(values).lengths()
    lengths = number_array(_strings(values.dictionary).lengths())
    return lengths.take(values.indices).fill_null(0).to_numpy()


def _kind_of(kind: Any) -> str | None:
    if is_text(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return KINDS[str]
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return KINDS[int]
    return KINDS[bool] if pa.types.is_boolean(kind) else None


def _instant(text: str | None, kind: Any) -> Any:
    """A time with no offset is in UTC."""
    try:
        return pa.array([text], pa.string()).cast(pa.timestamp(kind.unit)).cast(kind)
    except pa.ArrowInvalid:
        return pa.array([text], pa.string()).cast(kind)
