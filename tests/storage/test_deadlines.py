"""No request hangs, no slow one is cut off, and a store that asks for a wait gets it.

The product's 15 s of patience are `PATIENCE` here.
"""

import collections
import email.utils
import io
import socket
import threading
import time

import pytest

from ray_bpe import heartbeat
from ray_bpe.errors import PassingStorageError
from ray_bpe.storage import attempts, http_hooks, lease, requests
from ray_bpe.storage.location import Location
from ray_bpe.storage.streams import read_whole

import stores
from helpers import wait_until

PATIENCE = 0.15
WRITABLE = "s3", "gcs", "azure"


def only(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


@pytest.fixture
def root(store, monkeypatch):
    """A folder with one file. Its library has started, and has its usual retries."""
    store.options.pop("config_kwargs", None)
    store.put("d/a.txt", b"text")
    root = Location.of(f"{store.root}/d", store.options)
    assert (root / "a.txt").read() == b"text"
    monkeypatch.setattr(attempts, "SILENCE_SECONDS", PATIENCE)
    monkeypatch.setattr(requests, "BACKOFF_SECONDS", (0,) * 5)
    store.requests.clear()
    return root


@pytest.fixture
def beats():
    token = heartbeat.CURRENT.set(own := heartbeat.Heartbeat())
    yield own
    heartbeat.CURRENT.reset(token)


def hold(store, is_held):
    """Leave some requests unanswered until their client hangs up. Return those, as it does."""
    dropped = []

    def fault(request):
        if is_held(request):
            try:
                request.rfile.peek(1)
            finally:
                dropped.append(request.text)
            raise ConnectionError

    store.fault = fault
    return dropped


def leased(root):
    (held := root / ".lease-0").write(b"")
    return lease.Leased(root.fs, root.path, held)


@only("s3", "http", "hf", "gcs", "azure")
def test_an_unanswered_read_is_cancelled_and_made_again(store, root):
    def work():
        assert [child.name for child in root.children()] == ["a.txt"]
        assert read_whole(root / "a.txt") == (root / "a.txt").read() == b"text"

    seen = set()

    def is_new(request):
        kind = request.text, bool(request.headers["Range"])
        return kind not in seen and not seen.add(kind)

    dropped = hold(store, is_new)
    with requests.waiting_out_outages():
        work()
    wait_until(lambda: len(dropped) == len(seen) > 1)


@only(*WRITABLE)
def test_so_is_each_request_of_a_write_and_a_delete(store, root):
    folder, seen = leased(root), set()

    def is_new(request):
        is_read = request.command in ("GET", "HEAD")
        kind = request.command, *request.query, ".partial" in request.text, "b.txt" in request.text
        return not is_read and kind not in seen and not seen.add(kind)

    dropped = hold(store, is_new)
    with requests.waiting_out_outages():
        (root / "c.txt").write(b"plain")
        (folder / "b.txt").upload(io.BytesIO(b"leased"))
        (folder / "a.txt").delete()
    wait_until(lambda: len(dropped) == len(seen) > 4)
    found = {file.name: file.read() for file in root.children()}
    assert found == {".lease-0": b"", "b.txt": b"leased", "c.txt": b"plain"}


@only("hf")
def test_so_is_a_commit(store, root):
    first = iter([True])
    dropped = hold(store, lambda request: "/commit/" in request.text and next(first, False))
    with requests.waiting_out_outages(), lease.leased(root, ".*") as folder:
        (folder / "b.json").write(b"new")
    wait_until(lambda: dropped)
    assert (store.commits, store.files["d/b.json"]) == (1, b"new")


@only("s3")
@pytest.mark.parametrize("fault", ["silence", "the status 503"])
@pytest.mark.parametrize(("is_driver", "patiences"), [(False, 3), (True, 6)])
def test_an_outage_is_borne_for_a_time(
    store, root, fault, is_driver, patiences, monkeypatch, beats
):
    monkeypatch.setattr(requests, "OUTAGE_SECONDS", 6 * PATIENCE)
    folder, waits = leased(root), []
    monkeypatch.setattr(attempts.Attempt, "_pass", noting(attempts.Attempt._pass, waits))
    hold(store, lambda request: request.command == "PUT")
    if fault != "silence":
        store.fault = lambda request: request.command == "PUT" and 503
    cause = "no progress" if fault == "silence" else "503|ServiceUnavailable"
    with pytest.raises(PassingStorageError, match=cause), requests.waiting_out_outages(is_driver):
        (folder / "b.txt").write(b"new")
    # The try's own clock, unlike the wall's, does not depend on how busy this machine is.
    assert patiences - 0.5 < sum(waits) / PATIENCE < 2 * patiences
    assert beats.beats > len(waits) / 2


def noting(method, seconds):
    return lambda self, step: seconds.append(step) or method(self, step)


@only(*WRITABLE)
@pytest.mark.parametrize("tells_progress", [True, False])
def test_a_slow_upload_is_not_cut_off(store, root, tells_progress, monkeypatch, caplog):
    monkeypatch.setattr(attempts, "SILENCE_SECONDS", 3 * PATIENCE)
    if not tells_progress:
        monkeypatch.setattr(http_hooks._AiohttpExchange, "_acked", lambda _: 0)
    elif isinstance(store, stores.Azure):  # whose library times the reply from too early on
        root = Location.of(f"{store.root}/d", store.options | {"read_timeout": 2 * PATIENCE})
    store.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 50_000)
    store.intake_pause, size = PATIENCE / 10, 3_000_000
    (root / "b.txt").write(bytes(size))
    assert (root / "b.txt").info()["size"] == size and "trying again" not in caplog.text


@only("s3", "hf")
def test_nor_are_slow_downloads_and_those_that_wait_behind_them(store, root, monkeypatch, caplog):
    monkeypatch.setattr(attempts, "SILENCE_SECONDS", 3 * PATIENCE)
    store.put("d/b.md", bytes(40_000))
    store.pause = PATIENCE / 10
    files = [root / "b.md"] * 11  # s3fs has ten connections
    assert set(requests.side_by_side(Location.read, files)) == {bytes(40_000)}
    assert "trying again" not in caplog.text


@only("gcs")
def test_the_users_own_timeout_is_kept(store, root, caplog):
    store.fault = lambda _: time.sleep(2 * PATIENCE)
    file = Location.of(str(root / "a.txt"), store.options | {"requests_timeout": 60})
    assert file.exists() and "trying again" not in caplog.text


@only("s3", "http", "hf", "gcs", "azure")
def test_a_store_that_asks_for_a_wait_gets_it(store, root, caplog, monkeypatch, beats):
    is_hub, times = isinstance(store, stores.Hub), []
    status = 429 if is_hub else 503
    store.advice = {"RateLimit": '"api";r=0;t=138'} if is_hub else {"Retry-After": "139"}
    store.fault = lambda _: times.append(time.monotonic()) or (len(times) == 1 and status)
    asked = []
    monkeypatch.setattr(
        attempts, "asked_wait", lambda *reply: asked.append(requests.asked_wait(*reply)) or 0.6
    )
    root.driver.told_until = 0
    assert root.children()
    assert asked == [139] and times[1] - times[0] >= 0.6 and beats.beats > 1
    assert f"Waiting 1 s to list {root}, as its store asks." in caplog.messages


@only("s3", "hf")
def test_a_wait_of_a_day_is_an_error(store, root):
    store.advice = {"Retry-After": email.utils.formatdate(time.time() + 86_400.9, usegmt=True)}
    store.fault = lambda _: 503
    with pytest.raises(PassingStorageError, match=r"asks for a wait of 86\d\d\d s"):
        (root / "a.txt").read() if isinstance(store, stores.Hub) else (root / "b").write(b"")
    assert len(store.requests) == 1


@only(*WRITABLE)
def test_a_late_delete_spares_a_newer_file(store, root, monkeypatch):
    monkeypatch.setattr(attempts, "SILENCE_SECONDS", 15)
    folder = leased(root)

    def take_over(request):
        if request.command == "DELETE" and folder.lease.exists():
            store.remove("d/.lease-0")
            store.put("d/a.txt", b"of another run")

    store.fault = take_over
    with pytest.raises(OSError, match="another run has taken over"):
        (folder / "a.txt").delete()
    assert (root / "a.txt").read() == b"of another run"


@only("s3", "azure")
def test_requests_and_bytes_are_counted_as_the_store_sees_them(store, root, beats, monkeypatch):
    monkeypatch.setattr(attempts, "SILENCE_SECONDS", 15)
    size = 9 << 20 if isinstance(store, stores.S3Proxy) else 9  # two parts
    folder = leased(root)
    (folder / "b").write(bytes(size))
    (folder / "c").upload(io.BytesIO(b"abc"))
    assert read_whole(root / "c") + (root / "a.txt").start_if_present(2) == b"abcte"
    expected = {"requests": len(store.requests), "written_bytes": size + 3, "read_bytes": 5}
    assert beats.totals == collections.Counter(expected)


def test_a_try_that_was_given_up_cannot_spoil_the_next(tmp_path, monkeypatch):
    """Nothing can cancel this one, so it goes on after the write is done."""
    monkeypatch.setattr(attempts, "UNSEEN_SECONDS", PATIENCE)
    monkeypatch.setattr(attempts, "SILENCE_SECONDS", 10 * PATIENCE)
    monkeypatch.setattr(lease, "CHUNK_BYTES", 2)
    root = Location.of(f"memory://{tmp_path}")
    folder, held, woken = leased(root), [], threading.Event()
    monkeypatch.setattr(type(root.driver), "is_concurrent", True)

    def opening(path, mode, original=root.fs.open):
        if not held:
            held.append(threading.current_thread())
            woken.wait(60)
        return original(path, mode)

    monkeypatch.setattr(root.fs, "open", opening)
    (folder / "a").upload(io.BytesIO(b"abcdef"))
    (folder / "a").write(b"later")
    woken.set()
    held[0].join()
    assert {file.name: file.read() for file in root.children()} == {".lease-0": b"", "a": b"later"}
