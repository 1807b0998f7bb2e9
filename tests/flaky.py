"""The local disk as `flaky://`, where requests fail at random, before or after taking effect.

With `outage=(first, length)`, that stretch of requests is throttled. They are counted for each
process, or for all in the file `tally`. With `unlistable`, that folder's listings always fail.
"""

import collections
import functools
import itertools
import random
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

_REQUESTS = collections.defaultdict(itertools.count)  # by seed


def url(path):
    return f"flaky://{path}"


def _sometimes_failing(method):
    @functools.wraps(method)
    def request(self, *args, **kwargs):
        self.maybe_fail()
        result = method(self, *args, **kwargs)
        self.maybe_fail()
        return result

    return request


class FlakyFileSystem(LocalFileSystem):
    protocol = "flaky"
    cachable = False

    def __init__(self, odds=0.0, seed=0, password="", outage=(0, 0), unlistable="", **kwargs):
        self._tally = kwargs.pop("tally", None)
        super().__init__(**kwargs)
        self._seed, self._outage, self._unlistable = seed, outage, unlistable
        self._odds, self._random, self._password = odds, random.Random(seed), password

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("flaky://"))

    def unstrip_protocol(self, name):
        return url(name)

    def ls(self, path, *args, **kwargs):
        if self._unlistable and path.rstrip("/").endswith(self._unlistable):
            raise ConnectionResetError("injected into a listing")
        return super().ls(path, *args, **kwargs)

    def _number(self):
        if self._tally is None:
            return next(_REQUESTS[self._seed])
        with Path(self._tally).open("ab", buffering=0) as file:
            file.write(b".")
            return file.tell()

    def maybe_fail(self):
        first, length = self._outage
        if first <= self._number() < first + length:
            raise ConnectionError("injected: slow down")
        if self._random.random() < self._odds:
            raise ConnectionResetError(f"injected, with the password {self._password}")

    info = _sometimes_failing(LocalFileSystem.info)
    ls = _sometimes_failing(ls)
    cat_file = _sometimes_failing(LocalFileSystem.cat_file)
    pipe_file = _sometimes_failing(LocalFileSystem.pipe_file)
    mv = _sometimes_failing(LocalFileSystem.mv)
    _open = _sometimes_failing(LocalFileSystem._open)


fsspec.register_implementation("flaky", FlakyFileSystem, clobber=True)
