"""Remote files are read ahead of need, several ranges at a time, and each byte about once."""

import functools
import gzip
import subprocess
import sys
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.spec import AbstractBufferedFile

import ray_bpe
from ray_bpe import RayBpeError
from ray_bpe.corpus.sniffing import HEAD_BYTES
from ray_bpe.storage import streams
from ray_bpe.storage.location import Location

from helpers import END, ROOT, tokenizer_files


class WatchedFileSystem(fsspec.AbstractFileSystem):
    """The local disk as `watched://`, which tells `on_request` of each range that is asked for."""

    protocol = "watched"
    async_impl = True  # as object stores are: threads may share it
    mirror_sync_methods = False

    def info(self, path, **_):
        return fsspec.filesystem("file").info(path)

    def cat_file(self, path, start=None, end=None, **_):
        type(self).on_request(range(start, end))
        return fsspec.filesystem("file").cat_file(path, start, end)

    def _open(self, path, mode="rb", **options):
        return WatchedFile(self, path, mode, **options)


class WatchedFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        return self.fs.cat_file(self.path, start, end)


fsspec.register_implementation("watched", WatchedFileSystem, clobber=True)


@pytest.fixture(autouse=True)
def requests(monkeypatch):
    seen = []
    monkeypatch.setattr(streams, "REQUEST_BYTES", 10_000)
    monkeypatch.setattr(WatchedFileSystem, "on_request", seen.append, raising=False)
    return seen


def stream_over(data, tmp_path, size=None):
    (tmp_path / "data").write_bytes(data)
    return streams.Stream(Location.of(f"watched://{tmp_path}/data"), size or len(data))


def test_expected_ranges_are_requested_side_by_side(tmp_path, monkeypatch, rng):
    together = threading.Barrier(streams.REQUESTS_AHEAD, timeout=60)
    monkeypatch.setattr(WatchedFileSystem, "on_request", lambda _: together.wait())
    data = rng.randbytes(2 * streams.REQUESTS_AHEAD * streams.REQUEST_BYTES)
    with stream_over(data, tmp_path) as stream:
        stream.expect([range(len(data))])
        assert stream.read() == data


@pytest.mark.parametrize("concurrent", [True, False])
def test_a_wrong_hint_changes_no_read(concurrent, tmp_path, monkeypatch, rng):
    monkeypatch.setattr(WatchedFileSystem, "async_impl", concurrent)
    data = rng.randbytes(200_000)
    for _ in range(50):
        edges = [rng.randrange(-50_000, 250_000) for _ in range(6)]
        edges = sorted(edges) if rng.random() < 0.7 else edges
        with stream_over(data, tmp_path) as stream:
            stream.expect(map(range, edges[::2], edges[1::2]))
            for _ in range(10):
                start = stream.seek(max(0, stream.tell() + rng.randrange(-9_000, 20_000)))
                size = rng.randrange(30_000)
                assert stream.read(size) == data[start : start + size]


def test_a_file_that_changed_size_is_noticed_ahead_too(tmp_path):
    with stream_over(b"x" * 30_000, tmp_path, size=20_000) as stream:
        stream.expect([range(20_000)])
        with pytest.raises(RayBpeError, match="data was changed"):
            stream.read()


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.parquet"])
def test_a_remote_corpus_gives_the_same_files_and_only_its_text_is_fetched(
    name, real_documents, clean_files, requests, tmp_path, rng
):
    path, text = tmp_path / name, END.join(real_documents).encode()
    if name.endswith("parquet"):
        unread = [rng.randbytes(200_000) for _ in real_documents]
        table = pa.table({"image": unread, "text": real_documents})
        pq.write_table(table, path, row_group_size=4, compression="none", write_statistics=False)
    else:
        path.write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    ray_bpe.train(f"watched://{path}", vocab_size=500, output=tmp_path / "out", split_size="3MB")
    assert tokenizer_files(tmp_path / "out") == clean_files
    assert sum(map(len, requests)) < 1.25 * min(len(text), path.stat().st_size) + HEAD_BYTES
    assert max(map(len, requests)) < 70_000, "text was read with no hint"


def test_threads_take_turns_on_a_file_system_with_one_handle(corpus, clean_files, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(corpus, "a.txt")
    for run in range(5):
        url, output = f"tar://a.txt::{tmp_path}/a.tar", tmp_path / str(run)
        ray_bpe.train(url, vocab_size=500, output=output, workers=4, split_size="30kB")
        assert tokenizer_files(output) == clean_files


def test_a_stalled_request_does_not_keep_the_process(corpus):
    script = (
        "import threading, storage.test_streams as t\n"
        "t.WatchedFileSystem.on_request = lambda _: threading.Event().wait()\n"
        f"t.streams.Stream(t.Location.of('watched://{corpus}'), 9).expect([range(9)])"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", timeout=120)
    assert result.returncode == 0


def test_a_server_without_ranges_is_named_as_the_cause(corpus):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=corpus.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None  # the client hangs up on it
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(RayBpeError, match="range requests"):
            ray_bpe.train(f"http://127.0.0.1:{server.server_port}/{corpus.name}", vocab_size=300)
        server.shutdown()
