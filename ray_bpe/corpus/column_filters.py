"""This module applies a filter's condition to an Arrow column, and to Parquet's statistics."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ray_bpe.corpus.schemas import Column, plain_type
from ray_bpe.errors import InputError
from ray_bpe.kernels.arrow import is_text
from ray_bpe.settings.filters import KINDS, MISMATCH_REMEDY, Condition


class ColumnFilter:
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
        condition, facts = self._condition, row_group.column(self.column.leaves[0]).statistics
        if facts is None or self._kind.num_fields or not facts.has_null_count:
            return True
        if facts.null_count and condition.holds(None):
            return True
        if facts.null_count == row_group.num_rows:
            return False
        if condition.kind is None:
            return not condition.holds(None)
        # Statistics leave out NaN, which is unlike any value.
        if not facts.has_min_max or (pa.types.is_floating(self._kind) and condition.test == "not"):
            return True
        try:
            ends = self._comparable(pa.array([facts.min, facts.max], self._kind))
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
