"""This module reads the repositories of the Hugging Face Hub, at `hf://` URLs.

`HfFileSystem` lists a file's whole folder in order to open it, keeps every listing, and pickles
them all. So it is used for listing alone, and is made to forget.
"""

import contextlib
import errno
from collections.abc import Iterable, Iterator
from typing import Any

from ray_bpe.errors import ChangedFileError
from ray_bpe.storage.drivers.base import (
    SILENCE_SECONDS,
    Body,
    Download,
    Driver,
    Info,
    Target,
    check_range,
    check_status,
    range_header,
)


class _Download(Download):
    def read_into(self, position: int, buffer: memoryview) -> int:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore

        fs, path, _, stamp, _ = self.target
        if _is_in_bucket(path):
            return super().read_into(position, buffer)
        file = fs.resolve_path(path)
        url = hf_hub_url(
            file.repo_id,
            file.path_in_repo,
            repo_type=file.repo_type,
            revision=file.revision,
            endpoint=fs.endpoint,
        )
        headers = build_hf_headers(token=fs.token)
        headers |= {"Range": range_header(position, buffer), "Accept-Encoding": "identity"}
        body = Body(len(buffer), self.target)
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=SILENCE_SECONDS
        ) as reply:
            check_status(reply.status_code)
            if reply.is_error:
                reply.read()
                hf_raise_for_status(reply)
            if stamp and _hash_of(reply) != stamp:
                raise ChangedFileError
            check_range(reply.headers, position, self.target)
            for chunk in reply.iter_raw():
                if not body.missing:
                    break
                body.add(chunk)
        return body.copy_to(buffer)


class Hub(Driver):
    download = _Download
    is_flat = True
    is_concurrent = True

    @contextlib.contextmanager
    def turn(self, fs: Any) -> Iterator[None]:
        try:
            yield
        except (ValueError, NotImplementedError) as error:  # a URL that names no repository
            raise OSError(errno.EINVAL, str(error)) from None
        finally:
            fs.dircache.clear()

    def info(self, fs: Any, path: str) -> Info:
        # Only the expanded answer has hashes. For a repository itself it lists every commit.
        is_within = _is_in_bucket(path) or bool(fs.resolve_path(path).path_in_repo)
        return _stamped(fs.info(path, refresh=True, expand_info=is_within))

    def entries(self, fs: Any, path: str) -> Iterable[Info]:
        return [_stamped(info) for info in fs.ls(path, detail=True, refresh=True)]

    def tree(self, fs: Any, path: str) -> Iterable[Info]:
        return [_stamped(info) for info in fs.find(path, detail=True, refresh=True).values()]

    def checks_each_read(self, target: Target) -> bool:
        return not _is_in_bucket(target.path)


def _is_in_bucket(path: str) -> bool:
    return path.startswith("buckets/")


def _stamped(info: Info) -> Info:
    """Add the hash that the hub will send with the file's bytes."""
    large = info.get("lfs")
    return {**info, "etag": large["sha256"] if large else info.get("blob_id")}


def _hash_of(reply: Any) -> str:
    """The hub names a file's hash as it redirects to a mirror, which has ETags of its own."""
    linked = (step.headers.get("X-Linked-Etag") for step in (*reply.history, reply))
    etag: str = next(filter(None, linked), reply.headers.get("ETag", ""))
    return etag.removeprefix("W/").strip('"')
