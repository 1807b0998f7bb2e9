"""Fields such as `messages[].content` in an Arrow schema, and their values in a record batch."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_bpe.errors import InputError
from ray_bpe.jit import Int64s
from ray_bpe.settings.filters import EACH

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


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

    def find(self, field: str, setting: str) -> Column:
        """A name with dots in it wins over the nested path that it spells."""
        named = [column for column in self._columns if column.name == field]
        if not named:
            # pyarrow would read an unknown column as no rows.
            raise InputError(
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
