"""A model's weights in a `.safetensors` file: a length, a header in JSON, and the tensors' bytes.

The safetensors library needs a local file, holds all that it writes in memory, and has no bfloat16
without torch. Here only the tensors that change are loaded, and all others are copied in a stream.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from ray_bpe.errors import FormatError
from ray_bpe.formats.found import errors_naming
from ray_bpe.storage.location import Location
from ray_bpe.storage.streams import REQUEST_BYTES, Stream

# NumPy has no bfloat16, which is the upper half of a float32.
FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_METADATA = "__metadata__"


class Tensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]

    @property
    def size(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


class Weights(NamedTuple):
    file: Location
    size: int
    start: int  # of the tensors' bytes
    tensors: dict[str, Tensor]  # in the order of their bytes
    metadata: dict[str, msgspec.Raw]

    @staticmethod
    def at(file: Location, size: int) -> "Weights":
        damaged = FormatError(
            f"{file} is cut short, or is no safetensors file, such as a Git LFS pointer: fetch it"
        )
        with Stream(file, size) as stream, errors_naming(file):
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            if not 0 < length <= min(size - _LENGTH_BYTES, _MAX_HEADER_BYTES):
                raise damaged
            header = msgspec.json.decode(stream.read(length), type=dict[str, msgspec.Raw])
            metadata = {_METADATA: header.pop(_METADATA)} if _METADATA in header else {}
            tensors = {name: msgspec.json.decode(raw, type=Tensor) for name, raw in header.items()}
        tensors = dict(sorted(tensors.items(), key=lambda item: item[1].data_offsets))
        start, end = _LENGTH_BYTES + length, 0
        for tensor in tensors.values():
            item = np.dtype(FLOATS[tensor.dtype]).itemsize if tensor.dtype in FLOATS else None
            if tensor.data_offsets[0] != end or (
                item and math.prod(tensor.shape) * item != tensor.size
            ):
                raise damaged
            end += tensor.size
        if start + end != size:
            raise damaged
        return Weights(file, size, start, tensors, metadata)

    def load(self, name: str) -> np.ndarray:
        tensor = self.tensors[name]
        array = np.empty(tensor.shape, FLOATS[tensor.dtype])
        with Stream(self.file, self.size) as stream:
            stream.expect([span := self._span(tensor)])
            stream.seek(span.start)
            if stream.readinto(array.data) != array.nbytes:
                raise self.file.changed()
        return array

    def header(self, changed: Mapping[str, np.ndarray]) -> tuple[bytes, int]:
        """Return how the file opens once these tensors are replaced, and the size of the rest."""
        tensors, end = {}, 0
        for name, tensor in self.tensors.items():
            new = changed.get(name)
            shape, size = (tensor.shape, tensor.size) if new is None else (new.shape, new.nbytes)
            tensors[name], end = Tensor(tensor.dtype, list(shape), (end, end + size)), end + size
        header = msgspec.json.encode({**self.metadata, **tensors})
        header += b" " * (-len(header) % _LENGTH_BYTES)
        return len(header).to_bytes(_LENGTH_BYTES, "little") + header, end

    def content(self, changed: Mapping[str, np.ndarray]) -> Iterator[bytes]:
        yield self.header(changed)[0]
        with Stream(self.file, self.size) as stream:
            stream.expect(
                [self._span(t) for name, t in self.tensors.items() if name not in changed]
            )
            for name, tensor in self.tensors.items():
                if name in changed:
                    data = changed[name].reshape(-1).view(np.uint8)
                    yield from (
                        data[i : i + REQUEST_BYTES].tobytes()
                        for i in range(0, len(data), REQUEST_BYTES)
                    )
                    continue
                span = self._span(tensor)
                stream.seek(span.start)
                for start in span[::REQUEST_BYTES]:
                    wanted = min(REQUEST_BYTES, span.stop - start)
                    if len(chunk := stream.read(wanted)) != wanted:
                        raise self.file.changed()
                    yield chunk

    def _span(self, tensor: Tensor) -> range:
        return range(*(self.start + offset for offset in tensor.data_offsets))


def mean_of(rows: np.ndarray) -> np.ndarray:
    """Return it in the rows' own type, rounded to the nearest, and of two to the even one."""
    is_bfloat, total = rows.dtype == FLOATS["BF16"], np.zeros(rows.shape[1:])
    for first in range(0, len(rows), 1024):
        some = rows[first : first + 1024]
        floats = (some.astype(np.uint32) << 16).view(np.float32) if is_bfloat else some
        total += floats.sum(axis=0, dtype=np.float64)
    if not is_bfloat:
        return np.asarray(total / len(rows), rows.dtype)
    bits = np.asarray(total / len(rows), np.float32).view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, rows.dtype)
