"""This module downloads from S3, on the condition that the object still has the listed ETag."""

from typing import Any

from fsspec.asyn import sync

from ray_bpe.errors import ChangedFileError
from ray_bpe.storage.drivers.base import (
    Body,
    Download,
    ObjectStore,
    Target,
    check_range,
    check_status,
    range_header,
    stamp_of,
)
from ray_bpe.storage.requests import status_of


class _Download(Download):
    def read_into(self, position: int, buffer: memoryview) -> int:
        fs, path, _, stamp, _ = self.target
        bucket, key, version = fs.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": range_header(position, buffer)}
        if version:
            request["VersionId"] = version
        etag = stamp if self.driver.checks_each_read(self.target) else None
        # s3fs has this option for servers that mishandle the condition.
        if etag and not getattr(fs, "local_expiry_check", False):
            request["IfMatch"] = f'"{etag}"'
        body = Body(len(buffer), self.target)
        try:
            reply = fs.call_s3("get_object", **request, **fs.req_kw)
        except OSError as error:
            check_status(status_of(error) or 0)
            raise
        sync(fs.loop, self._receive, reply, position, etag, body)
        return body.copy_to(buffer)

    async def _receive(self, reply: Any, position: int, etag: str | None, body: Body) -> None:
        try:
            if etag and stamp_of(reply) != etag:
                raise ChangedFileError
            check_range(reply["ResponseMetadata"]["HTTPHeaders"], position, self.target)
            await body.receive(reply["Body"])
        finally:
            reply["Body"].close()


class S3(ObjectStore):
    download = _Download

    def checks_each_read(self, target: Target) -> bool:
        # A server that lists no ETags leaves a time as the stamp, and only that has a space.
        return bool(target.stamp and " " not in target.stamp)
