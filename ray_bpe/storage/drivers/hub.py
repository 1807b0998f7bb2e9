"""The repositories of the Hugging Face Hub, at `hf://` URLs.

`HfFileSystem` lists a file's whole folder in order to open it, keeps every listing, and pickles
them all. So it is used for listing alone, and is made to forget.
"""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_bpe.errors import ChangedFileError
from ray_bpe.storage.drivers.base import Driver, Info
from ray_bpe.storage.drivers.download import Body, Download, Target, check_status
from ray_bpe.storage.http_hooks import watch_httpx

_SHA256_DIGITS = 64  # a file with such a stamp is a large one, which a mirror serves
_EXPIRED = (400, 401, 403, 404, 410)
_MOST_REDIRECTS = 10


@dataclass
class _Mirror:
    """Where the hub sent us for one version of a file. It rations such answers, but not reads."""

    request: Any = None  # with no token, if it leads to another host
    lock: threading.Lock = field(default_factory=threading.Lock)


@functools.lru_cache(1024)
def _mirror_of(url: str, stamp: str) -> _Mirror:
    return _Mirror()


class _Download(Download):
    def read(self, position: int, size: int) -> list[bytes]:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore

        fs, path, _, stamp = self.target
        if _is_in_bucket(path):
            return super().read(position, size)
        file = fs.resolve_path(path)
        url = hf_hub_url(
            file.repo_id,
            file.path_in_repo,
            repo_type=file.repo_type,
            revision=file.revision,
            endpoint=fs.endpoint,
        )
        body, headers = Body(self.target, position, size), build_hf_headers(token=fs.token)
        if stamp and len(stamp) == _SHA256_DIGITS:
            mirror = _mirror_of(url, stamp)
            for _ in range(2):  # its signature lasts about an hour
                with mirror.lock:
                    request = mirror.request = mirror.request or _resolve(url, headers, stamp)
                if request is None:
                    break
                if _receive(request.url, request.headers, body, may_expire=True):
                    return body.chunks()
                if mirror.request is request:
                    mirror.request = None
        _receive(url, headers, body, stamp)
        return body.chunks()


def _resolve(url: str, headers: Mapping[str, str], stamp: str) -> Any:
    """Return the request that the hub redirects to, if any. It is for the whole file."""
    request = _session().build_request("HEAD", url, headers=headers)
    for _ in range(_MOST_REDIRECTS):  # a repository may have been renamed
        _check(reply := _session().send(request, follow_redirects=False))
        if (request := reply.next_request) is None or "X-Linked-Etag" in reply.headers:
            if _hash_of(reply) != stamp:
                raise ChangedFileError
            return request
    return None


def _receive(
    url: Any,
    headers: Mapping[str, str],
    body: Body,
    stamp: str | None = None,
    may_expire: bool = False,
) -> bool:
    """Return False if the URL has expired."""
    request = _session().build_request("GET", url, headers=headers)
    request.headers.update({"Range": body.range, "Accept-Encoding": "identity"})
    with contextlib.closing(_session().send(request, stream=True, follow_redirects=True)) as reply:
        if may_expire and reply.status_code in _EXPIRED:
            return False
        _check(reply)
        if stamp and _hash_of(reply) != stamp:
            raise ChangedFileError
        body.check(reply.headers)
        for chunk in reply.iter_raw():
            if not body.missing:
                break
            body.add(chunk)
    return True


def _check(reply: Any) -> None:
    from huggingface_hub.utils import hf_raise_for_status  # type: ignore

    check_status(reply.status_code)
    if reply.is_error:
        reply.read()
        hf_raise_for_status(reply)


def _session() -> Any:
    from huggingface_hub import get_session

    return watch_httpx(get_session())


class Hub(Driver):
    download = _Download
    is_flat = is_rationed = True
    is_concurrent = True

    @contextlib.contextmanager
    def turn(self, fs: Any) -> Iterator[None]:
        fs.max_workers = 1  # or a large tree is listed folder by folder
        session = _session()
        try:
            yield
        except RuntimeError as error:
            if session.is_closed:  # by any thread that failed to connect
                raise ConnectionError("its connection was closed") from error
            raise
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
