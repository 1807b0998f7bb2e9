"""A filter, the setting `where`: conditions that a record must all meet.

    {language: en, source: [web, books], score: {min: 0.5}, licence: {not: null}}

A filter is data, and nothing in it is ever run. One test of a value serves every format.
"""

import contextlib
import datetime
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ray_bpe.errors import did_you_mean
from ray_bpe.settings.fields import Name, check_distinct

Filters = tuple[dict[Name, Any] | Name, ...]  # all of them apply; a flag gives one as YAML text

EACH = "[]"  # in a field's name, it stands for each element of a list
KINDS = {str: "text", int: "a number", float: "a number", bool: "true or false"}
MISMATCH_REMEDY = (
    "mend the data or the filter, which takes text in quotes, numbers without, dates like "
    "2024-01-31 and a comparison like {min: 0.5}"
)

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "min": operator.ge,
    "max": operator.le,
    "above": operator.gt,
    "below": operator.lt,
}
_TESTS = ("in", "not", *_COMPARISONS)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NUMBER = re.compile(r"[-+]?(\d{1,100})|[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.I)
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_OTHER_BASE = re.compile(r"[-+]?0[\dxb_]|.*:")  # YAML takes 010 for 8, and 1:30 for 90
_EXPONENT_FORM = re.compile(r"[-+]?\d+\.?\d*e[-+]?\d+", re.IGNORECASE)  # YAML takes 1e-3 for text


class Condition(NamedTuple):
    field: str
    test: str
    values: frozenset[Any]  # those of "in" or "not", or else the one bound
    kind: str | None  # that of the values, from KINDS. With only null, any kind will do.

    def typed(self, cell: str) -> Any:
        """A CSV cell or a folder's name has no type, so it takes this one's if it can."""
        cell = cell.strip()
        if self.kind == KINDS[int] and (number := _NUMBER.fullmatch(cell)):
            return int(cell) if number[1] else float(cell)
        if self.kind == KINDS[bool] and cell.lower() in _TRUTHS:
            return _TRUTHS[cell.lower()]
        return cell if cell or "" in self.values else None

    def can_compare(self, value: Any) -> bool:
        """In text, dates are in order only year first, and numbers only if they are as long."""
        if value is None or self.kind is None:
            return True
        if not (isinstance(value, str) and self.kind == KINDS[str]):
            return KINDS.get(type(value)) == self.kind
        if self.test in _COMPARISONS and value.isdecimal() and min(self.values).isdecimal():
            return len(value) == len(*self.values)
        is_about_dates = self.test in _COMPARISONS and _DATE.match(*self.values)
        if is_about_dates and {value[10:11], min(self.values)[10:11]} == {" ", "T"}:
            return False  # the separator before the time would decide the order
        return not (is_about_dates and value and not _DATE.match(value))

    def holds(self, value: Any) -> bool:
        """`value` is null or of the condition's kind. Null, NaN and "" pass no comparison."""
        if self.test in _COMPARISONS:
            return value not in (None, "") and _COMPARISONS[self.test](value, *self.values)
        is_listed = value in self.values if self.kind else value is None
        return is_listed == (self.test == "in")

    def may_hold_between(self, least: Any, greatest: Any) -> bool:
        """Say whether it may hold for some value in a range, which leaves out null."""
        if self.test == "in":
            return any(value is not None and least <= value <= greatest for value in self.values)
        if self.test == "not" and least != greatest:
            return True
        return least == "" or self.holds(least) or self.holds(greatest)

    def mismatch(self, found: object) -> str:
        """Say that the field holds something else than the filter compares it with."""
        example = min((value for value in self.values if value is not None), default=None)
        return f"has {found} in {self.field!r}, which `where` compares with {example!r}"


def conditions_of(where: Filters | None) -> list[Condition]:
    """Raise a `ValueError` for a filter that is malformed."""
    conditions = []
    for field, asked in (item for given in where or () for item in _items_of(given)):
        if EACH in field:
            raise ValueError(f"where: {field!r} is within a list, and a filter tests whole records")
        tests = asked if isinstance(asked, Mapping) and asked else {"in": asked}
        conditions += [_condition(field, test, value) for test, value in tests.items()]
    check_distinct("where: the test", (f"{c.field} {c.test}" for c in conditions))
    return sorted(conditions, key=lambda condition: (condition.field, condition.test))


def canonical(where: Filters | None) -> dict[str, Any] | None:
    """Spell a filter so that two that say the same are equal, also after a trip through JSON."""
    spelled: dict[str, Any] = {}
    for field, test, values, _ in conditions_of(where):
        listed = sorted(values, key=repr)
        spelled.setdefault(field, {})[test] = listed[0] if test in _COMPARISONS else listed
    return spelled or None


def keep_as_typed(filter: Any) -> None:
    """Make text of the YAML nodes that would become another number than a person reads."""
    waiting, seen = [filter], set()
    while waiting:
        if id(node := waiting.pop()) in seen:  # an alias may lead in a circle
            continue
        seen.add(id(node))
        if node.id != "scalar":
            waiting += node.value if node.id == "sequence" else sum(node.value, ())
        elif node.tag.endswith((":int", ":float")) and _OTHER_BASE.match(node.value):
            node.tag = "tag:yaml.org,2002:str"


def _items_of(given: Mapping[str, Any] | str) -> list[tuple[str, Any]]:
    if not isinstance(given, str):
        return list(given.items())
    import yaml

    # Going by nodes keeps a field that is given twice, of which a dict would drop one.
    with contextlib.suppress(yaml.YAMLError):
        if isinstance(node := yaml.compose(given, yaml.SafeLoader), yaml.MappingNode):
            keep_as_typed(node)
            value_of = yaml.SafeLoader("").construct_document
            return [(str(key.value), value_of(value)) for key, value in node.value]
    raise ValueError(f"where: {given!r} is no YAML mapping: write it like 'score: {{min: 0.5}}'")


def _condition(field: str, test: str, given: Any) -> Condition:
    if test not in _TESTS:
        raise ValueError(
            f"where: {field!r} has the unknown test {test!r} (a nested field is written "
            f"{field}.NAME); {did_you_mean(test, _TESTS)}"
        )
    if test in _COMPARISONS and isinstance(given, str) and _EXPONENT_FORM.fullmatch(given):
        given = float(given)
    is_list = isinstance(given, list | tuple | set | frozenset)
    values = list(given) if is_list else [given]
    values = [value.isoformat() if isinstance(value, datetime.date) else value for value in values]
    if test in _COMPARISONS and (is_list or given is None or isinstance(given, bool)):
        raise ValueError(f"where: the {test} of {field!r} must be one number, text or date")
    kinds = {KINDS.get(type(value)) for value in values if value is not None}
    if not values or None in kinds or any(_is_not_finite(value) for value in values):
        raise ValueError(
            f"where: {field!r} cannot be compared with {given!r}: give text, a finite number, "
            "true, false, null, or a list of those"
        )
    if len(kinds) > 1:
        raise ValueError(
            f"where: the values {values!r} of {field!r} are of several kinds: put text in quotes, "
            "since YAML reads a bare no as false"
        )
    whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
    return Condition(field, test, frozenset(whole), next(iter(kinds), None))


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
