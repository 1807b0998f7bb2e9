"""On every kind of store, a listing is complete and a read is of the listed version, or fails."""

import gzip
import io
import pickle
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ray_bpe
from ray_bpe import heartbeat
from ray_bpe.corpus.listing import list_files
from ray_bpe.counts.tables import read_table
from ray_bpe.errors import ChangedFileError, InputError, PassingStorageError, StorageError
from ray_bpe.storage import streams
from ray_bpe.storage.location import Location
from ray_bpe.storage.streams import Stream

import stores
from helpers import END, tokenizer_files

NAMES = ["web/a/1.txt", "web/a/deep/2.txt", "web/b/3.txt", "web/b/4.md", "web/5.txt", "webs/6.txt"]


def only(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


def fill(store):
    for name in [*NAMES, "web/_SUCCESS", "web/.git/7.txt"]:
        store.put(name, name.encode())


def listed(store, path):
    return list_files([f"{store.root}/{path}"], store.options)


def content(file):
    with Stream(file.location, file.size, stamp=file.stamp) as stream:
        stream.expect([range(file.size)])
        return stream.read()


def train(store, path, **settings):
    url = f"{store.root}/{path}"
    return ray_bpe.train(url, input_storage_options=store.options, **settings)


def test_folders_and_globs(store):
    fill(store)
    for path, numbers in {
        "web": "12345",
        "web/": "12345",
        "web/**": "12345",
        "web/*/*.txt": "13",
        "web/**/*.txt": "1235",
        "web/*/deep": "2",
        "*/[ab]/3.txt": "3",
        "web/b/4.md": "4",
    }.items():
        wanted = [name.encode() for name in NAMES if name.rpartition("/")[2][0] in numbers]
        assert sorted(map(content, listed(store, path))) == sorted(wanted), path
    for path in ("web/*.csv", "none/*.txt", "none"):
        with pytest.raises(InputError, match="no file matches"):
            listed(store, path)


@pytest.mark.parametrize("status", [403, 500, 503])
def test_a_prefix_that_fails_is_an_error(store, status):
    fill(store)
    store.fault = lambda request: "web/b" in request.text and "*" not in request.text and status
    folder = Location.of(f"{store.root}/web/b", store.options)
    glob = "web/b/*/*.txt" if isinstance(store, stores.Hub) else "web/*/*.txt"  # in one listing
    for ask in (lambda: listed(store, glob), folder.children, folder.listing):
        with pytest.raises(StorageError, match="web/b") as failure:
            ask()
        error = pickle.loads(pickle.dumps(failure.value))
        assert type(error) is (StorageError if status == 403 else PassingStorageError)
        assert "\n" not in str(error)


def test_two_503s_in_a_row_are_outlasted(store):
    fill(store)
    files, faults = listed(store, "web/b/*.txt"), [503, 503]
    store.fault = lambda _: faults and faults.pop()
    assert listed(store, "web/b/*.txt") and not faults
    faults += [503, 503]
    assert content(files[0]) == b"web/b/3.txt" and not faults


@pytest.mark.parametrize("name", ["a.txt", "a.md"])
@pytest.mark.parametrize("change", [b"new text", b"a longer text", b"x", None])
def test_a_file_that_changed_after_the_listing_is_named(store, name, change):
    store.put(f"d/{name}", b"old text")
    (file,) = listed(store, "d")
    assert listed(store, f"d/{name}")[0].stamp == file.stamp != ""
    store.remove(f"d/{name}") if change is None else store.put(f"d/{name}", change)
    with pytest.raises(ChangedFileError, match=f"d/{name} was changed or removed"):
        content(file)
    if change:
        assert listed(store, "d")[0].stamp != file.stamp


def test_a_file_that_changes_between_two_requests_is_named(store, monkeypatch):
    monkeypatch.setattr(streams, "REQUEST_BYTES", 10)
    monkeypatch.setattr(streams, "REQUESTS_AHEAD", 1)
    store.put("a.txt", b"a" * 30)
    (file,) = listed(store, "a.txt")
    with (
        pytest.raises(ChangedFileError, match=r"a\.txt"),
        Stream(file.location, file.size, stamp=file.stamp) as stream,
    ):
        stream.expect([range(30)])
        assert stream.read1(10) == b"a" * 10
        store.put("a.txt", b"b" * 30)
        stream.read()


def table_counts(location, stamp=None):
    return [count for batch in read_table(location, "utf-8", stamp) for count in batch.counts]


def test_a_table_of_counts_is_the_planned_version(store):
    store.put("t.csv", b"word,count\nab,1\n")
    (file,) = listed(store, "t.csv")
    assert table_counts(file.location, file.stamp) == [1]
    store.put("t.csv", b"word,count\nab,2\n")
    with pytest.raises(ChangedFileError, match=r"t\.csv"):
        table_counts(file.location, file.stamp)
    assert table_counts(file.location) == [2]


def test_training_gives_the_clean_files(store, real_documents, clean_files, tmp_path):
    table = io.BytesIO()
    pq.write_table(pa.table({"text": real_documents[10:]}), table, row_group_size=3)
    store.put("d/a b.txt", END.join(real_documents[:10]).encode())
    store.put("d/e/b.parquet", table.getvalue())
    train(store, "d", vocab_size=500, output=tmp_path / "out", split_size="200kB", workers=2)
    assert tokenizer_files(tmp_path / "out") == clean_files


@only("hf", "http-dated")
def test_a_change_of_the_same_size_is_counted_again(store, tmp_path):
    for text in (b"ab ab ab", b"cd cd cd"):
        store.put("a.txt", text)
        settings = {"checkpoint": tmp_path / "checkpoint", "vocab_size": 258}
        assert text[:2] in train(store, "a.txt", **settings).vocab


@only("s3", "http", "hf")
def test_a_slow_download_beats(store):
    store.put("a.txt", bytes(20_000))
    (file,) = listed(store, "a.txt")
    store.pause, own = 0.01, heartbeat.CURRENT.get()
    before = own.beats
    assert content(file) == bytes(20_000)
    assert own.beats - before > 5


@only("s3")
def test_s3_reads_are_conditional_and_need_no_look_up(store):
    store.put("a.txt", b"text")
    (file,) = listed(store, "a.txt")
    assert file.stamp == "1cb251ec0d568de6a929b520c4aed8d1"  # as release 0.1.0 stored it
    conditions = []
    store.fault = lambda request: conditions.append(request.headers["If-Match"])
    assert content(file) == b"text"
    assert conditions == [f'"{file.stamp}"']


@only("s3", "gcs")
def test_folder_markers_are_not_files(store):
    for marker in ("pq", "pq/", "pq/a.parquet", "pq/a.parquet/", "pq/empty/", "pq/b_$folder$"):
        store.put(marker, b"")
    store.put("pq/a.parquet/part.txt", b"text")
    for path in ("pq", "pq/", "pq/**", "pq/*", "pq/*/*", "pq/**/*.parquet"):
        assert list(map(content, listed(store, path))) == [b"text"], path


@only("gcs", "azure")
def test_writing_needs_rights_on_objects_alone(store, corpus, clean_files):
    def of_the_bucket(request):
        return request.route.rstrip("/").endswith(("/b", "/b/b")) or (
            request.query.get("restype") == "container" and "comp" not in request.query
        )

    store.fault = lambda request: 403 if of_the_bucket(request) else None
    options = {"output": f"{store.root}/out", "output_storage_options": store.options}
    ray_bpe.train(corpus, vocab_size=400, **options)
    ray_bpe.train(corpus, vocab_size=500, overwrite=True, **options)
    written = {name[4:]: data for name, data in store.files.items() if name.startswith("out/")}
    assert written.pop("run.json") and written == clean_files


@only("gcs")
def test_objects_that_gcs_stores_gzipped(store, corpus, clean_files, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "REQUEST_BYTES", 50_000)
    store.gzipped = {"a.txt", "t.csv", "a.parquet"}
    store.put("a.txt", gzip.compress(corpus.read_bytes()))
    train(store, "a.txt", vocab_size=500, output=tmp_path / "out")
    assert tokenizer_files(tmp_path / "out") == clean_files
    store.put("t.csv", gzip.compress(b"word,count\nab,7\n"))
    assert table_counts(listed(store, "t.csv")[0].location) == [7]
    store.put("a.parquet", b"any")
    with pytest.raises(InputError, match="Content-Encoding"):
        listed(store, "a.parquet")


@only("hf")
def test_a_large_dataset_is_listed_once_and_read_side_by_side(store, monkeypatch):
    for number in range(27_000):
        store.put(f"data/{number % 3}/{number}.txt", b"%040d" % number)
    files = listed(store, "data/**/*.txt")
    assert len(files) == 27_000 and len(store.requests) < 40
    assert len(task := pickle.dumps(files[0])) < 700

    monkeypatch.setattr(streams, "REQUEST_BYTES", 10)
    together = threading.Barrier(streams.REQUESTS_AHEAD, timeout=60)
    store.fault = lambda request: "/mirror/" in request.text and together.wait() and None
    store.requests.clear()
    assert content(pickle.loads(task)) == b"0" * 40
    assert not any("/api/" in request for request in store.requests)


@only("hf")
def test_a_glob_over_many_folders_is_one_listing_and_one_resolve_a_file(store, monkeypatch):
    for number in range(200):
        store.put(f"data/{number // 2}/{('train', 'test')[number % 2]}/0.parquet", bytes(100))
    store.options["token"] = "hf_mine"
    files = listed(store, "data/*/train/*.parquet")
    assert len(files) == 100 and len(store.requests) <= 4
    assert sum("/tree/" in request for request in store.requests) == 1

    monkeypatch.setattr(streams, "REQUEST_BYTES", 20)
    tokens = set()
    store.fault = lambda r: tokens.add(("/mirror/" in r.text, r.headers["Authorization"]))
    for signature in "first", "renewed":
        store.requests.clear()
        store.signature = signature
        assert [content(file) for file in files[:3] * 2] == [bytes(100)] * 6
        assert sum("/resolve/" in request for request in store.requests) == 3
    assert tokens == {(False, "Bearer hf_mine"), (True, None)}


@only("gcs")
@pytest.mark.parametrize(("status", "cause"), [(400, "requester_pays=YOUR"), (401, "Refused")])
def test_a_refusal_of_gcs_is_one_line(store, status, cause, monkeypatch, capsys):
    monkeypatch.setattr("logging.root.handlers", [])  # as in the command, which has none
    store.put("a.txt", b"text")
    store.fault = lambda request: request.query.get("userProject") != "mine" and status
    with pytest.raises(StorageError, match=cause):
        listed(store, "a.txt")
    assert capsys.readouterr().err == ""
    store.options["requester_pays"] = "mine"
    assert content(listed(store, "a.txt")[0]) == b"text"


def test_a_pickled_file_is_small(store):
    fill(store)
    file = listed(store, "web")[0]
    assert len(task := pickle.dumps(file)) < 700
    assert content(pickle.loads(task)) == content(file)


def test_a_web_server_that_gives_no_stamp_leaves_nothing_to_resume(caplog):
    with stores.Web(validator=None) as store:
        store.put("a.txt", b"text")
        assert content(file := listed(store, "a.txt")[0]) == b"text"
        assert file.version != listed(store, "a.txt")[0].version
    assert "no ETag or time, so no later run can resume from 1 file" in caplog.text


@only("http")
def test_a_web_page_is_no_corpus(store, monkeypatch):
    page = 200, {"Content-Type": "text/html"}, b'<a href="/login">Please log in</a>'
    monkeypatch.setattr(store, "answer", lambda _: page)
    for path in ("a.txt", "folder/"):
        with pytest.raises(StorageError, match="a web page that links to no files"):
            listed(store, path)
