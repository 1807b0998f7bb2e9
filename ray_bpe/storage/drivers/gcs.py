"""Google Cloud Storage, with gzipped objects downloaded as they are stored.

gcsfs unpacks an object with `Content-Encoding: gzip` as it arrives. A range of one cannot be
unpacked, and the listed size is the packed one, so our readers unpack it themselves.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from fsspec.asyn import sync

from ray_bpe.storage.drivers.base import Info, ObjectStore
from ray_bpe.storage.drivers.download import Body, Download, check_status
from ray_bpe.storage.http_hooks import connect_timeout

# Or Python would print the traceback that gcsfs logs with each error.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


def is_stored_gzipped(info: Info) -> bool:
    return info.get("contentEncoding") == "gzip"


class _Download(Download):
    def read(self, position: int, size: int) -> list[bytes]:
        if not is_stored_gzipped(self._opened().details):
            return super().read(position, size)
        sync(self.target.fs.loop, self._receive, body := Body(self.target, position, size))
        return body.chunks()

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
        fs.requests_timeout = fs.requests_timeout or connect_timeout()  # gcsfs sets none
        return super().turn(fs)

    def delete(self, fs: Any, path: str, check: Callable[[], None]) -> None:
        (bucket, key, _), generation = fs.split_path(path), fs.info(path).get("generation")
        check()
        try:
            fs.call("DELETE", "b/{}/o/{}", bucket, key, ifGenerationMatch=generation)
        except FileExistsError:  # how gcsfs reports a 412
            raise ConnectionError("it was replaced meanwhile") from None
