"""Files on a web server, where the links of an index page are a folder.

We make our own requests in fsspec's session, because fsspec calls every URL a file and every
failure a missing file.
"""

import contextlib
import errno
from collections.abc import AsyncIterator, Iterable
from html.parser import HTMLParser
from typing import Any
from urllib.parse import urljoin

from fsspec.asyn import sync

from ray_bpe.errors import ChangedFileError
from ray_bpe.storage.drivers.base import Driver, Info, stamp_of
from ray_bpe.storage.drivers.download import Body, Download, check_status
from ray_bpe.storage.http_hooks import connect_timeout

_VALIDATORS = ("ETag", "Last-Modified")
_INDEX_TYPES = ("text/html", "application/json", "application/xml", "text/xml")


class _Download(Download):
    def read(self, position: int, size: int) -> list[bytes]:
        sync(self.target.fs.loop, self._receive, body := Body(self.target, position, size))
        return body.chunks()

    async def _receive(self, body: Body) -> None:
        fs, url, _, stamp = self.target
        # The reply's own validator is compared: `If-Match` fails across a redirect to a mirror.
        async with _request(fs, "GET", url, Range=body.range) as reply:
            if stamp:
                key = "Last-Modified" if stamp.endswith(" GMT") else "ETag"
                if stamp_of({key: reply.headers.get(key, stamp)}) != stamp:
                    raise ChangedFileError
            await body.receive(reply.headers, reply.content)


class Http(Driver):
    download = _Download
    wildcards = "*["  # "?" begins a query

    def turn(self, fs: Any) -> contextlib.AbstractContextManager[Any]:
        if "timeout" not in fs.client_kwargs:
            fs.kwargs.setdefault("timeout", connect_timeout())
        return super().turn(fs)

    def info(self, fs: Any, path: str) -> Info:
        from aiohttp import ClientResponseError

        # A signed URL allows GET alone, and some servers give a size only then.
        with contextlib.suppress(ClientResponseError, FileNotFoundError):
            info: Info = sync(fs.loop, _look_up, fs, "HEAD", path)
            if info["size"] is not None:
                return info
        return dict(sync(fs.loop, _look_up, fs, "GET", path))

    def entries(self, fs: Any, path: str) -> Iterable[Info]:
        """An index page gives no sizes, so each file that is wanted has to be looked up."""
        url, page = sync(fs.loop, _fetch_index, fs, path)
        folder = f"{url.rstrip('/')}/"
        kinds: dict[str, str] = {}
        for link in _Links(page).targets:
            target = urljoin(folder, link).partition("#")[0].partition("?")[0]
            name, slash, _ = target.removeprefix(folder).partition("/")
            if name and target.startswith(folder):
                kinds[name] = "directory" if slash else kinds.get(name, "file")
        if not kinds and not url.endswith("/"):
            raise OSError(errno.EINVAL, "it is a web page that links to no files below it")
        return [
            {"name": f"{path.rstrip('/')}/{name}", "type": kind, "size": None}
            for name, kind in kinds.items()
        ]


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


@contextlib.asynccontextmanager
async def _request(fs: Any, method: str, url: str, **headers: str) -> AsyncIterator[Any]:
    options = {"allow_redirects": True, **fs.kwargs}
    options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
    session = await fs.set_session()
    async with session.request(method, fs.encode_url(url), **options) as reply:
        check_status(reply.status)
        reply.raise_for_status()
        yield reply


async def _look_up(fs: Any, method: str, url: str) -> Info:
    async with _request(fs, method, url) as reply:
        if _is_index(reply):
            return {"name": url, "type": "directory", "size": 0}
        is_as_stored = reply.headers.get("Content-Encoding", "") in ("", "identity")
        validators = {key: reply.headers.get(key) for key in _VALIDATORS}
        size = reply.content_length if is_as_stored else None
        return {"name": url, "type": "file", "size": size, **validators}


def _is_index(reply: Any) -> bool:
    """Most servers send a folder's URL on to one that ends in "/", and others answer at once."""
    path = reply.url.path.lower()
    if path.endswith("/"):
        return reply.content_type in _INDEX_TYPES
    is_named_as_page = bool(reply.url.query) or path.endswith(("htm", "html"))
    return reply.content_type == "text/html" and not is_named_as_page


async def _fetch_index(fs: Any, url: str) -> tuple[str, str]:
    """Return the URL that answered, and its page."""
    # The URLs in a listing have lost their last "/", and not every server adds it again.
    with contextlib.suppress(FileNotFoundError):
        return await _fetch_page(fs, url)
    return await _fetch_page(fs, f"{url.rstrip('/')}/")


async def _fetch_page(fs: Any, url: str) -> tuple[str, str]:
    async with _request(fs, "GET", url) as reply:
        if reply.content_type != "text/html":
            raise OSError(errno.EINVAL, "the server gives no index page with links")
        return str(reply.url.with_query(None)), await reply.text(errors="replace")
