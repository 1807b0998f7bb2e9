"""moto's S3, with connections that stay open as S3's do, and a gate at which a test stops a run.

As a program it serves the bucket `test`, and offers its `Store` to the test on a Unix socket.

Patterns are searched for in `CLIENT METHOD /test/KEY?QUERY START-OF-BODY`.
"""

import contextlib
import os
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.managers import BaseManager
from urllib.parse import unquote

PORT, SOCKET, BUCKET = 9000, "/run/store", "test"


def shallow(key):
    """`copy.copy` would go through moto's pickling, which copies the content."""
    (copy := object.__new__(type(key))).__dict__.update(vars(key))
    return copy


class Store:
    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._bucket = self._backend.create_bucket(BUCKET, "us-east-1")
        self._changed = threading.Condition()
        self._awaited, self._to_pass, self._stopped_at = None, 0, None
        self._delay, self._unanswered, self._requests = ("", 0), [], []

    def put(self, key, data):
        """Return the ETag, which would otherwise be worked out while a job waits."""
        return self._backend.put_object(BUCKET, key, data).etag

    def put_copies(self, keys, data):
        """They share their memory."""
        self.put(keys[0], data)
        for key in keys[1:]:
            self._bucket.keys[key] = copy = shallow(self._backend.get_object(BUCKET, keys[0]))
            copy.name = key

    def get(self, prefix):
        """Return the objects whose keys start so, by the rest of the key."""
        keys = [key for key in self._bucket.keys if key.startswith(prefix)]
        return {key[len(prefix) :]: self._backend.get_object(BUCKET, key).value for key in keys}

    def requests(self):
        """All that have arrived since `reset`."""
        return self._requests[:]

    def delay(self, pattern, seconds):
        """Make these requests slow, in place of any that were."""
        self._delay = pattern, seconds

    def leave_unanswered(self, pattern):
        """Accept the next such request, and never say a word."""
        self._unanswered.append(pattern)

    def go_on(self, until=None, skip=0):
        """Serve requests. From the one that matches `until`, after `skip` others, all must wait."""
        with self._changed:
            self._awaited, self._to_pass, self._stopped_at = until, skip, None
            self._changed.notify_all()

    def stopped_at(self, seconds):
        """Return the request that closed the gate, or None if none has in that time."""
        with self._changed:
            return self._changed.wait_for(lambda: self._stopped_at, seconds)

    def heal(self):
        self._delay, self._unanswered = ("", 0), []

    def reset(self):
        self.heal()
        self.go_on()
        self._requests = []

    def hang_if_told(self, request):
        with self._changed:
            if not (found := [p for p in self._unanswered if re.search(p, request)]):
                return
            self._unanswered.remove(found[0])
            self._requests.append(f"unanswered: {request}")
        print(f"(S3 never answers {request[:100]})", file=sys.stderr, flush=True)
        threading.Event().wait()

    def admit(self, request):
        with self._changed:
            self._changed.wait_for(lambda: not self._stopped_at)
            self._requests.append(request)
            if self._awaited and re.search(self._awaited, request):
                self._to_pass -= 1
                if self._to_pass < 0:
                    self._stopped_at = request
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._stopped_at is not request)
        pattern, seconds = self._delay
        time.sleep(seconds if re.search(pattern, request) else 0)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def text(self):
        return f"{self.client_address[0]} {self.command} {unquote(self.path)}"

    def handle_expect_100(self):
        self.server.store.hang_if_told(self.text)
        return super().handle_expect_100()

    def respond(self):
        self.server.store.hang_if_told(self.text)
        size = int(self.headers["Content-Length"] or 0)
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionError
        self.server.store.admit(f"{self.text} {body[:80]}")
        headers = list(self.headers.items())
        reply = self.server.moto.open(self.path, method=self.command, headers=headers, data=body)
        self.send_response(reply.status_code)
        for name, value in ({"Content-Length": len(reply.data)} | dict(reply.headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.data)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import FakeKey
        from werkzeug.test import Client

        # moto would copy a whole object for each range. Kept in memory, its bytes can be shared.
        os.environ["MOTO_S3_DEFAULT_KEY_BUFFER_SIZE"] = str(1 << 40)
        FakeKey.value = FakeKey.value.getter(lambda key: key._value_buffer._file.getvalue())
        super().__init__(("", PORT), _Handler)
        self.store, self.moto = Store(), Client(create_backend_app("s3"), use_cookies=False)

    def finish_request(self, *args):
        with contextlib.suppress(ConnectionError, TimeoutError):  # clients come and go
            super().finish_request(*args)


class _Manager(BaseManager):
    pass


def store_at(socket):
    """The `Store` of a running server, for the test."""
    _Manager.register("store")
    (manager := _Manager(str(socket), b"test")).connect()
    return manager.store()


if __name__ == "__main__":
    server = _Server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    _Manager.register("store", lambda: server.store)
    control = _Manager(SOCKET, b"test").get_server()
    print("ready", flush=True)
    control.serve_forever()
