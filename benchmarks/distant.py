"""Simulated object storage, at `distant://`: the local disk, with a wait for each request."""

import time

import fsspec
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

SECONDS_A_REQUEST, BYTES_A_SECOND = 0.03, 80e6
requests = []  # the start and the end of each read or look-up


def _wait(size=0):
    started = time.perf_counter()
    time.sleep(SECONDS_A_REQUEST + size / BYTES_A_SECOND)
    requests.append((started, started + SECONDS_A_REQUEST + size / BYTES_A_SECOND))


def mean_under_way():
    """From the end of planning, which is the last time that none was, on to the last."""
    spans, first, latest = sorted(requests), 0, 0.0
    for index, (start, end) in enumerate(spans[: len(spans) // 10]):
        first, latest = index if start > latest else first, max(latest, end)
    return sum(end - start for start, end in spans[first:]) / (spans[-1][1] - spans[first][0])


class _File(LocalFileOpener):
    def read(self, size):
        _wait(size)
        return self.f.read(size)


class Distant(LocalFileSystem):
    protocol = "distant"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("distant://"))

    def info(self, path, **options):
        if isinstance(path, str):  # and no entry of a listing
            _wait()
        return super().info(path, **options)

    def _open(self, path, mode="rb", **_):
        return _File(path, mode, fs=self)


fsspec.register_implementation(Distant.protocol, Distant)
