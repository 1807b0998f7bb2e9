"""Google Cloud Storage, with gzipped objects downloaded as they are stored.

gcsfs unpacks an object with `Content-Encoding: gzip` as it arrives. A range of one cannot be
unpacked, and the listed size is the packed one, so our readers unpack it themselves.
"""

import contextlib
from typing import Any

from fsspec.asyn import sync

from ray_bpe.storage.drivers.base import Info, ObjectStore
from ray_bpe.storage.drivers.download import (
    Body,
    Download,
    check_status,
    silence_timeout,
)


def is_stored_gzipped(info: Info) -> bool:
    return info.get("contentEncoding") == "gzip"


class _Download(Download):
    def read_into(self, position: int, buffer: memoryview) -> int:
        if not is_stored_gzipped(self._opened().details):
            return super().read_into(position, buffer)
        sync(self.target.fs.loop, self._receive, body := Body(self.target, position, len(buffer)))
        return body.copy_to(buffer)

    async def _receive(self, body: Body) -> None:
        fs = self.target.fs
        async with fs.session.get(
            fs.url(self.target.path),
            params=fs._get_params({}),
            headers=fs._get_headers({"Range": body.range, "Accept-Encoding": "gzip"}),
            timeout=fs.requests_timeout,
            auto_decompress=False,
        ) as reply:
            check_status(reply.status)
            reply.raise_for_status()
            await body.receive(reply.headers, reply.content)


class Gcs(ObjectStore):
    download = _Download

    def turn(self, fs: Any) -> contextlib.AbstractContextManager[Any]:
        fs.requests_timeout = fs.requests_timeout or silence_timeout()  # gcsfs sets none
        return super().turn(fs)
