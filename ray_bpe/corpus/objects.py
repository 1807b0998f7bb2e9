"""Batches from what `texts=` is given: anything from strings to whole datasets.

Everything is taken an item at a time, so memory does not follow the length of an iterable.
"""

import dataclasses
import datetime
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ray_bpe.corpus.blocks import BLOCK_BYTES
from ray_bpe.corpus.columns import Columns
from ray_bpe.corpus.context import ReadContext
from ray_bpe.corpus.records import Records
from ray_bpe.corpus.totals import Batch
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.settings.filters import EACH, Condition
from ray_bpe.settings.inputs import ReadOptions

_DATASET_ROWS = 1000
_BYTES_BESIDE_A_TEXT = 64  # what Python spends on it, so that empty texts fill a batch too


def check_texts(texts: Any) -> None:
    """Refuse what Python would iterate over by character or by key."""
    if isinstance(texts, Mapping) and not _is_batch(texts):
        raise ConfigError(
            f"texts is a mapping with the keys {list(texts)[:5]}: pass one of its values, such as "
            "a dataset's split"
        )
    if isinstance(texts, str | bytes) or not _is_iterable(texts):
        raise ConfigError(
            f"texts is one {type(texts).__name__}: pass a list of strings, or give files as inputs"
        )


class Objects:
    """Reads strings, records and tables, and iterables of those to any depth."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context
        # A bare string is the field "text" of a record that has no other.
        self._bare = dataclasses.replace(
            context, options=ReadOptions(on_invalid=context.options.on_invalid)
        )
        self._strings, self._records = Records(self._bare), _Dicts(context)
        self._count = self._held = 0  # the items so far, and the bytes that wait for a batch

    def batches(self, texts: Any) -> Iterator[Batch]:
        yield from self._read([texts])
        yield from self._flush()

    def _read(self, items: Iterable[Any]) -> Iterator[Batch]:
        for item in items:
            if isinstance(item, str) or item is None:
                self._add_string(item or "")
            elif isinstance(item, Mapping) and not self._holds_records(item):
                self._add(self._records, dict(item))
            else:
                yield from self._read_many(item)
            if self._held >= BLOCK_BYTES:
                yield from self._flush()

    def _read_many(self, item: Any) -> Iterator[Batch]:
        if isinstance(item, Mapping):
            rows = zip(*item.values(), strict=True)
            return self._read(dict(zip(item, row, strict=True)) for row in rows)
        if _is_arrow_dataset(item):
            return self._read_dataset(item)
        if hasattr(item, "__arrow_c_stream__") or hasattr(item, "__arrow_c_array__"):
            return self._read_arrow(item)
        if isinstance(item, bytes) or not _is_iterable(item):
            raise InputError(
                f"{self._place()} is {item!r:.40}, of type {type(item).__name__}: give strings, "
                "records or batches of them"
            )
        if hasattr(item, "columns"):  # iterating over a frame gives the names of its columns
            raise InputError(
                f"{self._place()} is a table that Arrow cannot read: pass its text column"
            )
        return self._read(item)

    def _read_dataset(self, dataset: Any) -> Iterator[Batch]:
        """A dataset that was shuffled or filtered gives tables with a chunk for each row."""
        names = Columns(dataset.features.arrow_schema, self._context).names
        for table in dataset.select_columns(names).with_format("arrow").iter(_DATASET_ROWS):
            yield from self._read_tables(table.schema, table.combine_chunks().to_batches())

    def _read_arrow(self, item: Any) -> Iterator[Batch]:
        try:
            if hasattr(item, "columns") or hasattr(item, "schema"):
                tables = pa.RecordBatchReader.from_stream(item)
                yield from self._read_tables(tables.schema, tables)
            else:
                self._refuse_filter()
                column = pa.chunked_array([item] if isinstance(item, pa.Array) else item)
                table = pa.table({"text": column})
                yield from self._read_tables(table.schema, table.to_batches(), self._bare)
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise InputError(f"{self._place()} is no sound table ({error}): mend it") from None

    def _read_tables(
        self, schema: Any, tables: Iterable[Any], context: ReadContext | None = None
    ) -> Iterator[Batch]:
        columns = Columns(schema, context or self._context)
        for rows in tables:
            yield from columns.batches(rows.select(columns.names), self._count)
            self._count += len(rows)

    def _add_string(self, text: str) -> None:
        """Strings are the common case, so a usual one goes past `Records.add`."""
        self._refuse_filter()
        if not 0 < len(text) < BLOCK_BYTES:
            return self._add(self._strings, {"text": text})
        try:
            self._strings.documents.append(str.encode(text))
        except UnicodeEncodeError:
            return self._add(self._strings, {"text": text})
        self._count += 1
        self._held += len(text) + _BYTES_BESIDE_A_TEXT

    def _add(self, records: Records, record: dict[str, Any]) -> None:
        before = len(records.documents)
        records.add(record, self._place)
        for document in records.documents[before:]:
            if len(document) > self._context.limit:
                self._context.refuse(f", item {self._count}, is over", "divide it")
            self._held += len(document) + _BYTES_BESIDE_A_TEXT
        self._count += 1

    def _flush(self) -> Iterator[Batch]:
        self._held = 0
        yield from (some.take_batch() for some in (self._strings, self._records) if some.documents)

    def _holds_records(self, item: Mapping[str, Any]) -> bool:
        """If the text is within a list, a mapping of lists is one record."""
        return _is_batch(item) and not any(EACH in f for f in self._context.options.text_fields)

    def _refuse_filter(self) -> None:
        if self._context.options.where:
            raise ConfigError(
                f"`where` is set, but {self._place()} is bare text, which has no fields: pass "
                "records, or drop the filter"
            )

    def _place(self) -> str:
        return f"{self._context.name}, item {self._count},"


class _Dicts(Records):
    def comparable(self, value: Any, condition: Condition) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        return value.isoformat() if isinstance(value, datetime.date) else value


def _is_batch(item: Mapping[str, Any]) -> bool:
    """Say whether a mapping is columns of one length, as datasets give their batches."""
    are_columns = all(isinstance(value, list | np.ndarray) for value in item.values())
    return are_columns and len({len(value) for value in item.values()}) == 1


def _is_iterable(item: Any) -> bool:
    is_indexed = hasattr(item, "__getitem__") and hasattr(item, "__len__")
    return isinstance(item, Iterable) or is_indexed


def _is_arrow_dataset(item: Any) -> bool:
    """A Hugging Face dataset with a transform has other rows than its tables have."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    return kind is not None and isinstance(item, kind) and item.format["type"] != "custom"
