"""Running a function on each block of a Ray Dataset, as a task of Ray Data."""

import pickle
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from ray_bpe.errors import RayBpeError

R = TypeVar("R")


def is_ray_dataset(value: object) -> bool:
    """A program that has one has imported Ray Data, so this need not."""
    return "ray.data" in sys.modules and isinstance(value, sys.modules["ray.data"].Dataset)


def map_blocks(dataset: Any, function: Callable[[Any], R]) -> Iterator[R]:
    """Yield the result for each block's Arrow table, in any order. No block reaches the driver.

    Ray Data runs a lost task again, and passes on the result of only one try.
    """
    replies = dataset.map_batches(
        partial(_reply, function), batch_size=None, batch_format="pyarrow"
    )
    for row in replies.iter_rows():
        if isinstance(reply := pickle.loads(row["reply"]), RayBpeError):
            raise reply
        yield reply


def _reply(function: Callable[[Any], Any], block: Any) -> Any:
    """Our own errors travel as results, since Ray Data would print them with a traceback."""
    try:
        replies = [function(block)] if len(block) else []
    except RayBpeError as error:
        replies = [error]
    return pa.table({"reply": pa.array(map(pickle.dumps, replies), pa.large_binary())})
