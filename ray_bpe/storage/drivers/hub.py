"""The repositories of the Hugging Face Hub, at `hf://` URLs.

`HfFileSystem` lists a file's whole folder in order to open it, keeps every listing, and pickles
them all. So it is used for listing alone, and is made to forget.
"""

import contextlib
import errno
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ray_bpe.errors import ChangedFileError
from ray_bpe.storage.drivers.base import Driver, Info
from ray_bpe.storage.drivers.download import (
    SILENCE_SECONDS,
    Body,
    Download,
    Target,
    check_status,
)


class _Download(Download):
    def read_into(self, position: int, buffer: memoryview) -> int:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore

        fs, path, _, stamp = self.target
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
        body, headers = Body(self.target, position, len(buffer)), build_hf_headers(token=fs.token)
        headers |= {"Range": body.range, "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=SILENCE_SECONDS
        ) as reply:
            check_status(reply.status_code)
            if reply.is_error:
                reply.read()
                hf_raise_for_status(reply)
            if stamp and _hash_of(reply) != stamp:
                raise ChangedFileError
            body.check(reply.headers)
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

    def is_repository(self, path: str) -> bool:
        return not _is_in_bucket(path)

    def head(self, fs: Any, path: str) -> str:
        """Return the latest commit, or raise unless this user may add one."""
        api, at = _api_of(fs), fs.resolve_path(path)
        api.auth_check(at.repo_id, repo_type=at.repo_type, write=True)
        return str(api.repo_info(at.repo_id, repo_type=at.repo_type, revision=at.revision).sha)

    def commit(self, fs: Any, changes: Mapping[str, bytes | None], parent: str) -> None:
        """Write and delete (None) in one commit, which fails if `parent` is no longer the head."""
        from huggingface_hub import CommitOperationAdd as Add
        from huggingface_hub import CommitOperationDelete as Delete

        operations: list[Any] = []
        for path, data in changes.items():
            name = (at := fs.resolve_path(path)).path_in_repo
            operations.append(Delete(name) if data is None else Add(name, data))
        _api_of(fs).create_commit(
            at.repo_id,
            operations,
            commit_message="Write a tokenizer with ray-bpe",
            repo_type=at.repo_type,
            revision=at.revision,
            parent_commit=parent,
        )

    def checks_each_read(self, target: Target) -> bool:
        return not _is_in_bucket(target.path)


def _api_of(fs: Any) -> Any:
    from huggingface_hub import HfApi

    return HfApi(fs.endpoint, fs.token)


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
