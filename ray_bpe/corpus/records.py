"""Documents from records that are Python objects, as JSON, CSV and `texts=` give them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ray_bpe.corpus.chats import TOOLS_FIELD, ChatReading, chat_document
from ray_bpe.corpus.context import ReadContext
from ray_bpe.corpus.totals import BAD_TEXT_REMEDY, Batch
from ray_bpe.errors import InputError
from ray_bpe.kernels.arrow import string_array
from ray_bpe.kernels.strings import Strings
from ray_bpe.settings.filters import EACH, MISMATCH_REMEDY, Condition, conditions_of

MEND_OR_SKIP = "mend it, or pass --on-invalid skip"
MISSING = object()
SURROGATE = re.compile("[\ud800-\udfff]")

Record = Mapping[str, Any]


class BadRecordError(Exception):
    def __init__(self, problem: str, remedy: str = MEND_OR_SKIP) -> None:
        self.problem, self.remedy = problem, remedy


class Records:
    """Fills one batch after another. A subclass parses its format's raw records."""

    def __init__(self, context: ReadContext) -> None:
        self.documents: list[bytes] = []
        self._context, self._totals = context, context.totals
        self._fields = context.options.text_fields
        self._conditions = conditions_of(context.options.where)
        self.row = 0  # of the next record
        self._rows: list[int] = []  # of each document
        self._kept: list[list[Any]] = []  # a row for each document
        self._are_chats = isinstance(context.options, ChatReading)
        self._optional_fields = context.options.optional_fields
        self._partition = context.partition

    def add(self, raw: Any, place: Callable[[], str]) -> None:
        """Add a record's documents. `place` names the record, in case there is a problem."""
        try:
            record = self.parse(raw)
            if record is None:
                self._totals.empty_records += 1
            elif self._passes(record):
                self._add_documents(record, raw, place)
            else:
                self._totals.filtered_records += 1
        except BadRecordError as error:
            self._context.tolerate(f"{place()} {error.problem}", error.remedy)
            self._totals.skipped_records += 1
        if self._context.is_numbered:
            self._rows += [self.row] * (len(self.documents) - len(self._rows))
        self.row += 1

    def take_batch(self) -> Batch:
        documents, kept = Strings.of(self.documents), None
        if keep := self._context.keep:
            kept = self.kept_batch([[row[i] for row in self._kept] for i in range(len(keep))])
        rows = np.array(self._rows, np.int64) if self._context.is_numbered else None
        for held in self.documents, self._kept, self._rows:
            held.clear()
        return Batch(documents, kept=kept, rows=rows)

    def kept_batch(self, columns: list[list[Any]]) -> Any:
        fields = self._context.keep
        return pa.record_batch(list(map(self._column, fields, columns)), list(fields))

    def _column(self, field: str, values: list[Any]) -> Any:
        """With only nulls it has no type yet, so that it can join strings or lists."""
        kinds = {type(value) for value in values if value is not None}
        if len(kinds) > 1:
            raise InputError(
                f"{self._context.name} has a list in the field {field!r} of only some records: "
                "make it a list or null in all, or do not keep it"
            )
        if kinds == {str} and None not in values:  # `pa.array` would import pandas
            return string_array(Strings.of_texts(values)).cast(pa.string())
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError):  # items of several types
            return pa.array([each and list(map(as_text, each)) for each in values])

    def parse(self, raw: Any, errors: str = "surrogateescape") -> Record | None:
        """Return None for a blank line. `errors` says what becomes of bytes that are not UTF-8."""
        record: Record = raw
        return record

    def comparable(self, value: Any, condition: Condition) -> Any:
        """Return a field's value as the filter is to see it."""
        return value

    def _passes(self, record: Record) -> bool:
        found = self._totals.records_with_field
        for field in self._optional_fields:
            found[field] = found.get(field, 0) + (field in self._partition or _is_in(record, field))
        for condition in self._conditions:
            value = value_at(record, condition.field)
            if value is MISSING and condition.field in self._partition:
                continue
            value = None if value is MISSING else self.comparable(value, condition)
            if not condition.can_compare(value):
                remedy = f"{MISMATCH_REMEDY}, or pass --on-invalid skip"
                raise BadRecordError(condition.mismatch(f"{value!r:.40}"), remedy)
            if not condition.holds(value):
                return False
        return True

    def _add_documents(self, record: Record, raw: Any, place: Callable[[], str]) -> None:
        before = len(self.documents)
        if self._are_chats:
            self.documents.append(self._chat(record))
        else:
            texts = self._texts(record)
            try:
                self.documents += list(map(str.encode, texts))
            except UnicodeEncodeError:
                self.documents += self._mended(texts, raw, place)
        added = self.documents[before:]
        self._totals.empty_records += added.count(b"")
        if self._context.keep:
            row = [self._kept_value(record, field, place) for field in self._context.keep]
            self._kept += [row] * len(added)

    def _chat(self, record: Record) -> bytes:
        if (messages := value_at(record, self._fields[0])) is MISSING:
            raise BadRecordError(_lacking(record, self._fields[0]), "check --chat-field")
        try:
            return chat_document(messages, record.get(TOOLS_FIELD))
        except ValueError as error:
            raise BadRecordError(str(error)) from None

    def _texts(self, record: Record) -> list[str]:
        """A field that is absent counts as null, if the record has text at another place."""
        values = [(field, value) for field in self._fields for value in _values_at(record, field)]
        if values and all(value is MISSING for _, value in values):
            remedy = "set --text-field, or pass --format text to read whole files as plain text"
            raise BadRecordError(_lacking(record, self._fields[0]), remedy)
        for field, value in values:
            if not (isinstance(value, str) or value is None or value is MISSING):
                inner = [repr(name) for name in _field_names(value, field) if name != field]
                advice = f" (within it: {', '.join(dict.fromkeys(inner[:20]))})" if inner else ""
                raise BadRecordError(f"has no string in its field {field!r}{advice}")
        return [value if isinstance(value, str) else "" for _, value in values]

    def _mended(self, texts: list[str], raw: Any, place: Callable[[], str]) -> list[bytes]:
        problem = f"{place()} has invalid text (bad bytes or a lone surrogate)"
        self._context.tolerate(problem, BAD_TEXT_REMEDY)
        valid = [text for text in texts if not SURROGATE.search(text)]
        if self._context.options.on_invalid == "skip":
            self._totals.skipped_records += len(texts) - len(valid)
            return list(map(str.encode, valid))
        self._totals.replaced_records += len(texts) - len(valid)
        replaced = self._texts(self.parse(raw, "replace") or {})
        return [SURROGATE.sub("\ufffd", text).encode() for text in replaced]

    def _kept_value(self, record: Record, field: str, place: Callable[[], str]) -> Any:
        """A bad value never costs its record, so that `keep` does not change the documents."""
        value = value_at(record, field)
        value = self._partition.get(field, MISSING) if value is MISSING else value
        if value is None:
            return None
        text: Any
        if value is MISSING:
            problem, text = _lacking(record, field), None
            remedy = "check --keep, or pass --on-invalid replace to store a null"
        else:
            spelled = as_text(value)
            text, problem = SURROGATE.sub("\ufffd", spelled), f"has invalid text in {field!r}"
            remedy, is_valid = BAD_TEXT_REMEDY, text == spelled
            if isinstance(value, list):
                text = _without_objects(value if is_valid else json.loads(text))
            if is_valid:
                return text
        self._context.tolerate(f"{place()} {problem}", remedy)
        self._totals.replaced_records += 1
        return text


def value_at(record: Any, path: str) -> Any:
    """A key with dots in it wins over the nested path that it spells."""
    if isinstance(record, dict) and path in record:
        return record[path]
    for key in path.split("."):
        if record is None:
            return None
        record = record.get(key, MISSING) if isinstance(record, dict) else MISSING
    return record


def _values_at(record: Any, path: str) -> list[Any]:
    """Return a value for each element that a path reaches. A null list has no elements."""
    if EACH not in path or (isinstance(record, dict) and path in record):
        return [value_at(record, path) if path else record]
    outer, _, inner = path.partition(EACH)
    items = value_at(record, outer) if outer else record
    if items is MISSING:
        return [MISSING]
    if not isinstance(items, list | None):
        raise BadRecordError(f"has no list in its field {outer!r}")
    if inner and any(isinstance(item, str) for item in items or ()):
        raise BadRecordError(f"has bare text in its list {outer!r}")
    return [value for item in items or () for value in _values_at(item, inner.removeprefix("."))]


def _is_in(record: Record, field: str) -> bool:
    """A null parent does not show that a field within it is spelt rightly."""
    parent = "" if field in record or field.endswith(EACH) else field.rpartition(".")[0]
    if parent and all(value is None for value in _values_at(record, parent)):
        return False
    return any(value is not MISSING for value in _values_at(record, field))


def _lacking(record: Record, field: str) -> str:
    names = list(dict.fromkeys(_field_names(record, "")))[:20] if record else []
    return f"has no field {field!r} (its fields: {', '.join(map(repr, names)) or 'none'})"


def _field_names(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _field_names(inner, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and value:
        yield from _field_names(value[0], name + EACH)
    else:
        yield name


def as_text(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _without_objects(value: Any) -> Any:
    """Objects become JSON text, since their fields may differ from record to record."""
    if isinstance(value, list):
        return list(map(_without_objects, value))
    return as_text(value) if isinstance(value, dict) else value
