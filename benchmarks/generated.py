"""Text whose vocabulary never stops growing, as files at `generated://`.

Words are drawn by rank from an unbounded Zipf law with exponent 1.25, so distinct words grow as a
power of the size (about 0.8, faster than in natural text). A word spells its rank in syllables of
unequal frequency. The text is made as it is read, so it needs no disk.
"""

import io

import fsspec
import numba
import numpy as np
from fsspec.implementations.local import LocalFileSystem

_CONSONANTS = np.frombuffer(b"tttnnnsssrrhhddllcmwfgypbvkjxqzt", np.uint8)
_VOWELS = np.frombuffer(b"eeeaaooiiuyeaoei", np.uint8)
_END = np.frombuffer(b"<|endoftext|>", np.uint8)
_DOCUMENT_BYTES = 1 << 20
_MULTIPLIER, _INCREMENT = 6364136223846793005, 1442695040888963407


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _fill(document, number):
    state, end = (number + 1) * 0x2545F4914F6CDD1D, 0
    while end < len(document) - 48:
        state = state * _MULTIPLIER + _INCREMENT
        root = 2.0**40 / ((state >> 24 & (1 << 40) - 1) + 1)
        letters = rank = np.int64(min(root * root * root * root, 1e15))
        document[end], end, rank = ord(" "), end + 1, rank * 4096
        while rank:
            letters = letters * _MULTIPLIER + _INCREMENT
            document[np.uint64(end)] = _CONSONANTS[letters >> 59 & 31]
            document[np.uint64(end + 1)] = _VOWELS[letters >> 50 & 15]
            end, rank = end + 2, rank >> 6
    document[end:] = ord("\n")
    document[-len(_END) :] = _END


class _Text(io.RawIOBase):
    def __init__(self, size):
        self._size, self._position = size, 0
        self._number, self._document = None, np.empty(_DOCUMENT_BYTES, np.uint8)

    def seek(self, position, whence=io.SEEK_SET):
        self._position = position + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer):
        target = np.frombuffer(buffer, np.uint8)[: self._size - self._position]
        done = 0
        while done < len(target):
            number, start = divmod(self._position, _DOCUMENT_BYTES)
            if number != self._number:
                _fill(self._document, number)
            some = self._document[start : start + len(target) - done]
            target[done : done + len(some)] = some
            self._number, self._position, done = (
                number,
                self._position + len(some),
                done + len(some),
            )
        return done


class GeneratedFileSystem(fsspec.AbstractFileSystem):
    """`generated://1000000.txt` has that many bytes. A shorter file is the start of a longer."""

    protocol = "generated"
    async_impl = True  # as object stores are: threads may share it
    mirror_sync_methods = False

    def info(self, path, **_):
        path = self._strip_protocol(path)
        return {"name": path, "type": "file", "size": int(path.removesuffix(".txt")), "etag": "1"}

    def _open(self, path, mode="rb", **_):
        return _Text(self.info(path)["size"])


class RemoteFileSystem(LocalFileSystem):
    """This machine's files at `remote://`, which are read as those of an object store are."""

    protocol, async_impl, mirror_sync_methods = "remote", True, False

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("remote://")


fsspec.register_implementation("remote", RemoteFileSystem, clobber=True)
fsspec.register_implementation("generated", GeneratedFileSystem, clobber=True)

if __name__ == "__main__":
    import generated  # noqa: F401 (workers find the class by this name)

    from ray_bpe.cli import main

    main()
