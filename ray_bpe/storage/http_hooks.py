"""The HTTP exchanges that the stores' libraries make within a try, for `attempts.py` to watch.

s3fs, gcsfs, adlfs and fsspec's HTTP all use aiohttp, but tell nothing of progress, and none lets us
at its session. So we wrap the one method that all their requests pass through. Outside our own
tries, it does as it did. The hub's library uses httpx, which has hooks.
"""

import asyncio
import contextlib
import functools
import socket
import struct
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from ray_bpe.storage.attempts import CURRENT, Abandoned, Exchange

_CONNECT_SECONDS = 20
_BYTES_ACKED = struct.Struct("120xQ")  # in Linux's `tcp_info`
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_lock = threading.Lock()


class _AiohttpExchange(Exchange):
    def __init__(self, request: Any) -> None:
        super().__init__(request.method, request.url, request.headers)
        self._request, self._loop = request, asyncio.get_running_loop()
        self._task, self.is_queued = asyncio.current_task(), True
        self._connection: Any = None
        self._acked_before = 0

    def connected(self, connection: Any) -> None:
        self._connection = connection
        self._acked_before = self._acked()
        if not self._acked_before:  # Linux would have counted the handshake
            self.unseen_bytes = _length(self._request.headers)

    def reply(self) -> tuple[int, Mapping[str, str]] | None:
        response = self._request.response
        return (response.status, response.headers) if self._body() else None

    def bytes_moved(self) -> int:
        body = self._body()
        return max(0, self._acked() - self._acked_before) + (body.total_bytes if body else 0)

    def is_closed(self) -> bool:
        return bool(self._connection.closed)

    def keep_alive(self) -> None:
        """aiohttp begins to wait for a reply while an upload is still in the system's buffers."""

        def wait_anew() -> None:
            if not self._body() and (protocol := self._connection.protocol) is not None:
                protocol.start_timeout()

        self._loop.call_soon_threadsafe(wait_anew)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(self._abort)

    def _abort(self) -> None:
        """After a mere close, the system would deliver what it holds once the network heals."""
        if transport := self._connection and self._connection.transport:
            with contextlib.suppress(OSError, AttributeError):
                self._socket().setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            transport.abort()
        if self._task:
            self._task.cancel()

    def _body(self) -> Any:
        return getattr(self._request.response, "content", None)

    def _socket(self) -> Any:
        return self._connection.transport.get_extra_info("socket")

    def _acked(self) -> int:
        """Return the bytes that have reached the other end, or 0 if the system does not say."""
        try:
            info = self._socket().getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
            return int(_BYTES_ACKED.unpack(info)[0])
        except (OSError, AttributeError, struct.error):  # or there is no connection now
            return 0


def watch_aiohttp() -> None:
    if "aiohttp" in sys.modules:
        with _lock:
            _wrap_connect()


@functools.cache
def _wrap_connect() -> None:
    from aiohttp import BaseConnector

    original = BaseConnector.connect

    @functools.wraps(original)
    async def connect(connector: Any, req: Any, *args: Any, **options: Any) -> Any:
        attempt = CURRENT.get()
        # A library's own background task may outlive the try that began it.
        if attempt is None or (attempt.is_over and not attempt.is_abandoned):
            return await original(connector, req, *args, **options)
        exchange = _AiohttpExchange(req)
        try:
            if seconds := attempt.begin(exchange):
                await asyncio.sleep(seconds)
            exchange.connected(connection := await original(connector, req, *args, **options))
        except Abandoned:
            raise asyncio.CancelledError from None
        except Exception as error:
            attempt.note_fault(str(error) or "a timeout in connecting")
            raise
        finally:
            exchange.is_queued = False
        return connection

    BaseConnector.connect = connect  # type: ignore


def connect_timeout() -> Any:
    """Return a timeout for aiohttp, whose default would end a slow transfer after five minutes."""
    from aiohttp import ClientTimeout

    return ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)


class _HttpxExchange(Exchange):
    def __init__(self, request: Any) -> None:
        super().__init__(request.method, request.url, request.headers)
        self.unseen_bytes = _length(request.headers)
        self.response: Any = None

    def reply(self) -> tuple[int, Mapping[str, str]] | None:
        return (self.response.status_code, self.response.headers) if self.response else None

    def bytes_moved(self) -> int:
        return int(self.response.num_bytes_downloaded) if self.response else 0

    def is_closed(self) -> bool:
        return bool(self.response.is_closed)


def watch_httpx(client: Any) -> Any:
    with _lock:
        if _on_request not in client.event_hooks["request"]:
            client.event_hooks["request"].append(_on_request)
            client.event_hooks["response"].append(_on_response)
    return client


def _on_request(request: Any) -> None:
    if attempt := CURRENT.get():
        request.extensions["ray_bpe"] = exchange = _HttpxExchange(request)
        time.sleep(attempt.begin(exchange))
        # No other thread can end it, so it ends by itself soon after the try has.
        seconds = 1.2 * attempt.patience * exchange.slowness
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write"), seconds)


def _on_response(response: Any) -> None:
    if exchange := response.request.extensions.get("ray_bpe"):
        exchange.response = response


def _length(headers: Mapping[str, str]) -> int:
    """botocore names the length of a body that it sends in chunks with a header of its own."""
    return int(headers.get("Content-Length") or headers.get("X-Amz-Decoded-Content-Length") or 0)
