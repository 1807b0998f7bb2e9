"""Converts `Strings` to Arrow arrays and back, without copying the text."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ray_bpe.jit import Int64s
from ray_bpe.kernels.strings import Strings


def string_array(strings: Strings) -> Any:
    buffers = [None, pa.py_buffer(strings.offsets), pa.py_buffer(strings.data)]
    return pa.Array.from_buffers(pa.large_string(), strings.size, buffers)


def number_array(values: NDArray[Any]) -> Any:
    """Unlike `pa.array`, this does not import pandas."""
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def is_text(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        return is_text(kind.value_type)
    strings = (pa.string(), pa.large_string(), pa.string_view())
    return kind in (*strings, pa.binary(), pa.large_binary(), pa.binary_view(), pa.null())


def strings_of(array: Any) -> Strings:
    """The array may have any text type, but no nulls."""
    if len(array) == 0:
        return Strings.of([])
    if array.type not in (pa.string(), pa.large_string()):
        array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    width = np.int32 if array.type == pa.string() else np.int64
    bounds = np.frombuffer(offsets, width, len(array) + 1, array.offset * width().itemsize)
    return Strings(np.frombuffer(data or b"", np.uint8), bounds.astype(np.int64))


def int64s_of(array: Any) -> Int64s:
    return np.frombuffer(array.buffers()[1] or b"", np.int64, len(array), array.offset * 8)
