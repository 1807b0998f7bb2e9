"""S3: downloads on the condition of the listed ETag, and uploads that can be revoked."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from fsspec.asyn import sync

from ray_bpe.errors import ChangedFileError
from ray_bpe.storage.attempts import UNSEEN_SECONDS
from ray_bpe.storage.drivers.base import ObjectStore, Write, stamp_of
from ray_bpe.storage.drivers.download import (
    Body,
    Download,
    Target,
    check_status,
)
from ray_bpe.storage.requests import may_pass, side_by_side, status_of

_PARTS_AT_ONCE = 4
_CONNECTIONS = 128  # botocore's 10 would keep small files waiting for each other


class _Download(Download):
    def read(self, position: int, size: int) -> list[bytes]:
        fs, path, _, stamp = self.target
        (bucket, key, version), body = fs.split_path(path), Body(self.target, position, size)
        request = {"Bucket": bucket, "Key": key, "Range": body.range}
        if version:
            request["VersionId"] = version
        etag = stamp if self.driver.checks_each_read(self.target) else None
        # s3fs has this option for servers that mishandle the condition.
        if etag and not getattr(fs, "local_expiry_check", False):
            request["IfMatch"] = f'"{etag}"'
        try:
            reply = fs.call_s3("get_object", **request, **fs.req_kw)
        except OSError as error:
            check_status(status_of(error) or 0)
            raise
        sync(fs.loop, self._receive, reply, etag, body)
        return body.chunks()

    async def _receive(self, reply: Any, etag: str | None, body: Body) -> None:
        try:
            if etag and stamp_of(reply) != etag:
                raise ChangedFileError
            await body.receive(reply["ResponseMetadata"]["HTTPHeaders"], reply["Body"])
        finally:
            reply["Body"].close()


class S3(ObjectStore):
    download = _Download

    def turn(self, fs: Any) -> contextlib.AbstractContextManager[Any]:
        fs.read_timeout = UNSEEN_SECONDS  # its 15 s would cut our later tries short
        fs.config_kwargs = {"max_pool_connections": _CONNECTIONS} | fs.config_kwargs
        return super().turn(fs)

    def upload(self, write: Write) -> None:
        """A multipart upload shows nothing until it is completed, and needs no copy."""
        fs, (bucket, key, _) = write.fs, write.fs.split_path(write.path)
        upload = {"Bucket": bucket, "Key": key}

        def call(verb: str, **more: Any) -> Any:
            return write.retrying(partial(fs.call_s3, verb, **upload, **more))

        def send(part: tuple[int, bytes | memoryview]) -> dict[str, Any]:
            reply = call("upload_part", PartNumber=part[0], Body=bytes(part[1]))
            return {"PartNumber": part[0], "ETag": reply["ETag"]}

        upload["UploadId"] = call("create_multipart_upload")["UploadId"]
        with write.unfinished(partial(fs.call_s3, "abort_multipart_upload", **upload)):
            parts = list(side_by_side(send, enumerate(write.chunks(), 1), _PARTS_AT_ONCE))
            write.check()
            call("complete_multipart_upload", MultipartUpload={"Parts": parts})

    def cancel_uploads(self, fs: Any, folder: str, is_ours: Callable[[str], bool]) -> None:
        bucket, prefix, _ = fs.split_path(folder)
        start: dict[str, str] = {}
        while True:
            page = fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix, **start)
            for upload in page.get("Uploads", ()):
                if is_ours(f"{bucket}/{upload['Key']}"):
                    with contextlib.suppress(FileNotFoundError):  # it has just ended
                        fs.call_s3("abort_multipart_upload", upload, Bucket=bucket)
            if not page.get("IsTruncated"):
                return
            start = {key: page[f"Next{key}"] for key in ("KeyMarker", "UploadIdMarker")}

    def delete(self, fs: Any, path: str, check: Callable[[], None]) -> None:
        (bucket, key, _), etag = fs.split_path(path), stamp_of(fs.info(path))
        check()
        try:
            fs.call_s3("delete_object", Bucket=bucket, Key=key, IfMatch=f'"{etag}"')
        except OSError as error:
            if may_pass(error):
                raise
            super().delete(fs, path, check)  # the store knows no condition, or the file is newer

    def checks_each_read(self, target: Target) -> bool:
        # A server that lists no ETags leaves a time as the stamp, and only that has a space.
        return bool(target.stamp and " " not in target.stamp)
