"""Small servers on loopback that stand in for a web site, the Hugging Face Hub, GCS and Azure.

The real client libraries talk to them. `S3Proxy` stands before a real S3 server. Any of them can be
told to fail, to hang or to send slowly.
"""

import base64
import contextlib
import hashlib
import http.client
import json
import logging
import re
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

_clock = count(1_700_000_000)


class Store(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.times, self.requests = {}, {}, []
        self.fault = lambda request: None  # may wait, and may return a status to fail with
        self.pause = 0  # seconds between the kilobytes of a body
        self.intake_pause = 0  # seconds between the blocks of 64 kB that it takes in
        self.advice = {}  # the headers of an injected failure
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up, and that is no error."""

    def put(self, name, data):
        self.files[name], self.times[name] = data, next(_clock)

    def remove(self, name):
        del self.files[name]

    def digest(self, name):
        return hashlib.sha256(self.files[name]).hexdigest()

    def below(self, prefix, is_recursive):
        """Return the files and the folders whose names start with a prefix."""
        names = sorted(name for name in self.files if name.startswith(prefix))
        deep = set() if is_recursive else {name for name in names if "/" in name[len(prefix) :]}
        folders = {name[: name.index("/", len(prefix)) + 1] for name in deep}
        return [name for name in names if name not in deep], sorted(folders)

    def refusal(self, status):
        return status, {}, b""

    def download(self, request, name, headers):
        data = self.files[name]
        span = request.headers["Range"] or request.headers["x-ms-range"]
        if not span:
            return 200, headers, data
        start, end = map(int, re.findall(r"\d+", span))
        if start >= len(data):
            return self.refusal(416)
        end = min(end, len(data) - 1)
        headers["Content-Range"] = f"bytes {start}-{end}/{len(data)}"
        return 206, headers, data[start : end + 1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        parts = urlsplit(self.path)
        self.route, self.query = unquote(parts.path), dict(parse_qsl(parts.query))
        self.text = f"{self.command} {unquote(self.path)}"
        store = self.server
        self.body = b"".join(self._intake(int(self.headers["Content-Length"] or 0)))
        store.requests.append(self.text)
        fault = store.fault(self)
        status, headers, body = store.refusal(fault) if fault else store.answer(self)
        headers |= store.advice if fault else {}
        self.status = status
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        step = 1000 if store.pause else len(body) + 1
        for start in range(0, 0 if self.command == "HEAD" else len(body), step):
            self.wfile.write(body[start : start + step])
            time.sleep(store.pause)

    def _intake(self, size):
        for start in range(0, size, 64_000):
            time.sleep(self.server.intake_pause)
            yield self.rfile.read(min(size - start, 64_000))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass


def _json(value, **headers):
    return 200, {"Content-Type": "application/json", **headers}, json.dumps(value).encode()


class Web(Store):
    """Serves index pages as Apache does, and gives either an ETag or a time."""

    def __init__(self, validator="ETag"):
        super().__init__()
        self.root, self.options, self._validator = self.url, {}, validator

    def answer(self, request):
        name = request.route[1:]
        if name in self.files:
            stamps = {
                "ETag": f'"{self.digest(name)}"',
                "Last-Modified": formatdate(self.times[name], usegmt=True),
            }
            headers = {key: stamps[key] for key in stamps if key == self._validator}
            return self.download(request, name, headers)
        if not any(self.below(f"{name.rstrip('/')}/".lstrip("/"), False)):
            return self.refusal(404)
        if not request.route.endswith("/"):
            return 301, {"Location": f"{quote(request.route)}/"}, b""
        files, folders = self.below(name, False)
        links = ["?C=N;O=D", "../", "/", *(quote(child[len(name) :]) for child in files + folders)]
        page = "".join(f'<a href="{link}">{escape(link)}</a>' for link in links)
        return 200, {"Content-Type": "text/html"}, page.encode()


class Hub(Store):
    """Holds the dataset `me/texts`. Its large files, .txt and .parquet, are on a mirror."""

    root = "hf://datasets/me/texts"
    _LARGE = (".txt", ".parquet")

    def __init__(self):
        super().__init__()
        self.options, self.commits = {"endpoint": self.url, "token": False}, 0
        self.signature = "first"  # the mirror takes no other

    def refusal(self, status):
        return status, {"X-Error-Code": "EntryNotFound"} if status == 404 else {}, b""

    def answer(self, request):
        if request.route.endswith("/auth-check/write"):
            return _json({})
        pattern = r"(?:/api)?/datasets/me/texts(?:/([\w-]+)/main/?(.*))?|/mirror/(.*)"
        if not (match := re.fullmatch(pattern, request.route)):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        verb, name, mirrored = match.groups()
        if mirrored:
            is_there = mirrored in self.files and request.query["of"] == self.digest(mirrored)
            if not is_there or request.query["signed"] != self.signature:
                return self.refusal(403)
            return self.download(request, mirrored, {"ETag": '"the mirror\'s own"'})
        if verb == "tree":
            return self._tree(request, name)
        if verb == "paths-info":
            name = dict(parse_qsl(request.body.decode()))["paths"]
            exists = name in self.files or any(self.below(f"{name}/", False))
            return _json([self._entry(name)] if exists else [])
        if verb == "preupload":
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            return _json({"files": [file | regular for file in json.loads(request.body)["files"]]})
        if verb == "commit":
            return self._commit(*map(json.loads, request.body.splitlines()))
        if verb != "resolve":
            return _json({"id": "me/texts", "sha": f"{self.commits:040}"})
        if name not in self.files:
            return self.refusal(404)
        if name.endswith(self._LARGE):
            host, digest = f"http://localhost:{self.server_port}", self.digest(name)
            mirror = f"{host}/mirror/{quote(name)}?of={digest}&signed={self.signature}"
            return 302, {"Location": mirror, "X-Linked-Etag": f'"{digest}"'}, b""
        return self.download(request, name, {"ETag": f'"{self.digest(name)[:40]}"'})

    def _commit(self, header, *changes):
        if int(header["value"]["parentCommit"]) != self.commits:
            return self.refusal(412)
        for change in (change["value"] for change in changes):
            if "content" in change:
                self.put(change["path"], base64.b64decode(change["content"]))
            else:
                self.remove(change["path"])
        self.commits += 1
        oid = f"{self.commits:040}"
        return _json({"commitOid": oid, "commitUrl": f"{self.url}/datasets/me/texts/commit/{oid}"})

    def _tree(self, request, name):
        is_recursive = request.query.get("recursive", "").lower() == "true"
        files, folders = self.below(f"{name}/" if name else "", is_recursive)
        names, start = [folder[:-1] for folder in folders] + files, int(request.query.get("at", 0))
        if not names:
            return self.refusal(404)
        more = f"{self.url}{quote(request.route)}?recursive={is_recursive}&at={start + 1000}"
        headers = {"Link": f'<{more}>; rel="next"'} if start + 1000 < len(names) else {}
        return _json([self._entry(name) for name in names[start : start + 1000]], **headers)

    def _entry(self, name):
        if name not in self.files:
            return {"type": "directory", "path": name, "oid": "0" * 40}
        size, digest = len(self.files[name]), self.digest(name)
        large = {"oid": digest, "size": size, "pointerSize": 130}
        large = large if name.endswith(self._LARGE) else None
        return {"type": "file", "path": name, "size": size, "oid": digest[:40], "lfs": large}


class Gcs(Store):
    """Holds the bucket `b`. The objects named in `gzipped` have that Content-Encoding."""

    root = "gs://b"

    def __init__(self):
        super().__init__()
        self.options = {"endpoint_url": self.url, "token": "anon", "project": "p"}
        self.gzipped = set()

    def refusal(self, status):
        pays = "Bucket is a requester pays bucket but no user project provided."
        error = {"code": status, "message": pays if status == 400 else "Refused."}
        return status, {}, json.dumps({"error": error}).encode()

    def answer(self, request):
        route = request.route.rstrip("/")
        if request.command != "GET" and request.command != "HEAD":
            return self._change(request, route)
        if route.endswith("/b/b"):
            return _json({"kind": "storage#bucket", "name": "b"})
        if route.endswith("/b/b/o"):
            query = request.query
            files, folders = self.below(query.get("prefix", ""), not query.get("delimiter"))
            items = [self._entry(name) for name in files]
            return _json({"kind": "storage#objects", "items": items, "prefixes": folders})
        if (name := request.route.partition("/b/b/o/")[2]) not in self.files:
            return self.refusal(404)
        if request.query.get("alt") != "media":
            return _json(self._entry(name))
        headers = {"Content-Encoding": "gzip"} if name in self.gzipped else {}
        return self.download(request, name, headers)

    def _change(self, request, route):
        name, _, target = route.partition("/b/b/o/")[2].partition("/rewriteTo/b/b/o/")
        if request.query.get("uploadType") == "resumable":
            name = json.loads(request.body)["name"]
            return 200, {"Location": f"{self.url}/session/{quote(name)}"}, b""
        if route.startswith("/session/"):  # in one chunk, as the files of tests are small
            self.put(name := route.removeprefix("/session/"), request.body)
        elif request.query.get("uploadType") == "multipart":
            _, about, data = request.body.rpartition(b"\n--")[0].split(b"\n\n", 2)
            name = json.loads(about.partition(b"\n")[0])["name"]
            self.put(name, data)
        elif name not in self.files:
            return self.refusal(404)
        elif target:
            self.put(target, self.files[name])
            return _json({"done": True})
        elif request.query.get("ifGenerationMatch") not in (None, str(self.times[name])):
            return self.refusal(412)
        else:
            self.remove(name)
            return 204, {}, b""
        return _json(self._entry(name))

    def _entry(self, name):
        entry = {"name": name, "bucket": "b", "size": str(len(self.files[name]))}
        entry |= {"generation": str(self.times[name])}
        entry |= {"etag": self.digest(name), "updated": "2026-01-01T00:00:00.000Z"}
        return entry | ({"contentEncoding": "gzip"} if name in self.gzipped else {})


class Azure(Store):
    """Holds the container `c`."""

    root = "az://c"

    def __init__(self):
        super().__init__()
        self._blocks, self._copies = {}, {}
        connection = f"AccountName=me;AccountKey=a2V5;BlobEndpoint={self.url}/me;"
        self.options = {"connection_string": f"DefaultEndpointsProtocol=http;{connection}"}

    def refusal(self, status):
        codes = {403: "AuthorizationFailure", 404: "BlobNotFound", 503: "ServerBusy"}
        return status, {"x-ms-error-code": codes.get(status, "InternalError")}, b""

    def answer(self, request):
        name, query = request.route.removeprefix("/me/c").lstrip("/"), request.query
        if query.get("comp") == "list":
            return self._list(query.get("prefix", ""), query.get("delimiter", ""))
        if query.get("restype") == "container":
            return 200, {}, b""
        if request.command == "PUT":
            return self._write(request, name)
        if name not in self.files:
            return self.refusal(404)
        if request.command == "DELETE":
            if request.headers["If-Match"] not in (None, f'"{self.digest(name)}"'):
                return self.refusal(412)
            self.remove(name)
            return 202, {}, b""
        status = "success"
        if source := self._copies.pop(name, None):  # a copy ends only when it is looked at
            status = "pending"
            self.put(name, self.files.get(source, b""))
        headers = {"ETag": f'"{self.digest(name)}"', "x-ms-blob-type": "BlockBlob"}
        return self.download(request, name, headers | {"x-ms-copy-status": status})

    def _write(self, request, name):
        if source := request.headers["x-ms-copy-source"]:
            self._copies[name] = unquote(source).partition("/me/c/")[2]
            self.put(name, b"")
            return 202, {"x-ms-copy-status": "pending"}, b""
        if request.query.get("comp") == "block":
            self._blocks[name] = self._blocks.get(name, b"") + request.body
        else:
            is_list = request.query.get("comp") == "blocklist"
            self.put(name, self._blocks.pop(name, b"") if is_list else request.body)
        return 201, {}, b""

    def _list(self, prefix, delimiter):
        files, folders = self.below(prefix, not delimiter)
        blobs = "".join(
            f"<Blob><Name>{escape(name)}</Name><Properties><Etag>{self.digest(name)}</Etag>"
            f"<Content-Length>{len(self.files[name])}</Content-Length>"
            "<BlobType>BlockBlob</BlobType></Properties></Blob>"
            for name in files
        ) + "".join(f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in folders)
        page = (
            f'<EnumerationResults ContainerName="c"><Delimiter>{delimiter}</Delimiter>'
            f"<Blobs>{blobs}</Blobs><NextMarker/></EnumerationResults>"
        )
        return 200, {"Content-Type": "application/xml"}, page.encode()


@contextlib.contextmanager
def s3_server():
    """Run moto's S3 server, and give its host and port."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel("ERROR")
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        yield server.get_host_and_port()
    finally:
        server.stop()


class S3Proxy(Store):
    """Relays to a new bucket on the S3 server at `address`, a host and a port."""

    def __init__(self, address):
        super().__init__()
        self._address, self._bucket = address, f"b{next(_clock)}"
        self.root = f"s3://{self._bucket}"
        no_retries = {"retries": {"max_attempts": 0}}
        self.options = {"endpoint_url": self.url, "config_kwargs": no_retries}
        self._send("PUT", f"/{self._bucket}")

    def put(self, name, data):
        self._send(
            "PUT", f"/{self._bucket}/{quote(name)}", data, {"x-amz-acl": "public-read-write"}
        )

    def remove(self, name):
        self._send("DELETE", f"/{self._bucket}/{quote(name)}")

    def refusal(self, status):
        code = {
            403: "AccessDenied",
            500: "InternalError",
            501: "NotImplemented",
            503: "ServiceUnavailable",
        }[status]
        return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()

    def answer(self, request):
        return self._send(request.command, request.path, request.body, dict(request.headers))

    def _send(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection(*self._address)
        connection.request(method, path, body, {"Authorization": "AWS testing:", **(headers or {})})
        with connection.getresponse() as reply:
            kept = {k.title(): v for k, v in reply.getheaders() if k.lower() != "connection"}
            return reply.status, kept, reply.read()
