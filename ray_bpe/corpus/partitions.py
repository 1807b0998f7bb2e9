"""Hive partitions: folders like `language=en/`, which give a field to every record below them."""

import re
from collections.abc import Callable
from urllib.parse import unquote

from ray_bpe.errors import InputError
from ray_bpe.settings.filters import MISMATCH_REMEDY, conditions_of
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.storage.location import Location

_PARTITION = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_of(location: Location) -> dict[str, str | None]:
    found = _PARTITION.findall(f"/{location.path}") if "=" in location.path else ()
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in found}


def partition_filter(reading: ReadOptions) -> Callable[[Location], bool]:
    """Make a test of whether a file's folders meet the conditions that are about them."""
    conditions = conditions_of(reading.where)

    def passes(location: Location) -> bool:
        partition = partition_of(location) if conditions else {}
        for condition in conditions:
            if condition.field in partition:
                value = condition.typed(partition[condition.field] or "")
                if not condition.can_compare(value):
                    problem = condition.mismatch(repr(value))
                    raise InputError(f"the path {location} {problem}: {MISMATCH_REMEDY}")
                if not condition.holds(value):
                    return False
        return True

    return passes
