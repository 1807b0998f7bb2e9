"""Files as they really come, at any split size."""

import bz2
import gzip
import json
import lzma
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ray_bpe
from ray_bpe import RayBpeError, limits
from ray_bpe.corpus import blocks
from ray_bpe.corpus.listing import list_files
from ray_bpe.corpus.reader import Reader
from ray_bpe.corpus.splits import make_splits, plan_splits, segments_of, whole_files
from ray_bpe.corpus.totals import Totals
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.inputs import ReadOptions

import naive
from helpers import END, run_record
from texts import PATTERNS, hard_text

GPT2 = PATTERNS["gpt2"]
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def read(path, size=10**9, pattern=GPT2, specials=(END,), **reading):
    pretokenizer, reading = (
        Pretokenizer(Recipe.of_pattern(pattern), specials),
        ReadOptions(**reading),
    )
    reader, words, totals = Reader(pretokenizer), Counter(), Totals()
    segments = segments_of(list_files([str(path)], {}, reading), reading, size)
    for split in make_splits(segments, reading, size):
        for pretokens in reader.pretokens(split, totals):
            words.update(w for w in pretokens.to_list() if w not in pretokenizer.specials)
    return words, totals


def count(*documents):
    return naive.count(documents, GPT2, [END])


def jsonl(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.fixture
def save(tmp_path):
    def save(name, data):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(data, bytes):
            path.write_bytes(data)
        else:
            pq.write_table(pa.table(data), path, row_group_size=2)
        return path

    return save


@pytest.mark.parametrize("name", PATTERNS)
def test_text_gives_the_same_counts_at_every_split_and_block_size(name, save, rng, monkeypatch):
    specials = [END, "<a>", "<a>b", "b<"]
    for _ in range(12):
        text = "x" + hard_text(rng, 90, specials)
        path = save("a.txt", rng.choice([b"", b"\xef\xbb\xbf"]) + text.encode())
        expected = naive.count([text], PATTERNS[name], specials)
        documents = len(naive.pretokens(text, r"(?s).+", specials))
        for size in (1, 2, 7, 40, 10**6):
            monkeypatch.setattr(blocks, "BLOCK_BYTES", rng.choice([1, 5, 32, 1 << 20]))
            words, totals = read(path, size, PATTERNS[name], specials)
            assert words == expected
            assert totals.documents == documents
            assert totals.bytes == sum(len(word) * n for word, n in expected.items())


@pytest.mark.parametrize("name", PATTERNS)
def test_long_records_are_counted_in_parts_with_the_same_result(name, save, rng, monkeypatch):
    specials = [END, "<a>", "<a>b", "b<"]
    texts = [hard_text(rng, rng.choice([0, 5, 400]), specials) for _ in range(40)]
    path = save("a.jsonl", jsonl(*texts))
    whole = read(path, pattern=PATTERNS[name], specials=specials)
    assert whole[0] == naive.count(texts, PATTERNS[name], specials)
    for size in (7, 50, 90):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
        assert read(path, pattern=PATTERNS[name], specials=specials) == whole


def test_a_long_record_is_pretokenized_a_block_at_a_time(save, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    files = list_files([str(save("a.jsonl", jsonl("ab " * 10_000)))], {})
    (split,) = plan_splits(whole_files(files), ReadOptions(), 10**6)
    reader = Reader(Pretokenizer(Recipe.of_pattern(GPT2), []))
    assert max(some.total_bytes for some in reader.pretokens(split, Totals())) < 2100


def test_a_custom_pattern_is_cut_at_document_ends_only(save, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8)
    path = save("a.txt", f"one two, three{END}four 5 six{END}".encode() * 3)
    for size in (3, 20, 1000):
        assert read(path, size, r"(?s).+")[0] == {b"one two, three": 3, b"four 5 six": 3}


@pytest.mark.parametrize("on_invalid", ["replace", "skip"])
def test_invalid_bytes_give_the_same_counts_at_every_split_size(on_invalid, save, rng, monkeypatch):
    for _ in range(30):
        data = bytearray(("x" + hard_text(rng, 60, [END])).encode())
        for _ in range(4):
            data.insert(rng.randint(1, len(data)), rng.choice(b"\x80\xc3\xe4\xf0\xff"))
        path = save("a.txt", bytes(data))
        if on_invalid == "replace":
            expected = count(data.decode(errors="replace"))
        else:
            expected = count(*data.decode(errors="replace").split("\ufffd"))
        invalid = len(data) - len(data.decode(errors="ignore").encode())
        for size in (1, 3, 11, 10**6):
            monkeypatch.setattr(blocks, "BLOCK_BYTES", rng.choice([4, 1 << 20]))
            words, totals = read(path, size, on_invalid=on_invalid)
            assert (words, totals.replaced_bytes + totals.skipped_bytes) == (expected, invalid)


@pytest.mark.parametrize("size", [1, 5, 64, 10**6])
def test_formats_agree(size, save, rng):
    documents = ["a\n\nb\n\n" * 3, "a\0\0b" * 3, "c\r\nd\r\n", *(hard_text(rng, 20) for _ in "abc")]
    for path in (
        save("a.txt", END.join(documents).encode()),
        save("a.jsonl", jsonl(*documents)),
        save("a.parquet", {"text": documents}),
    ):
        words, totals = read(path, size)
        assert words == count(*documents)
        assert totals.documents == sum(map(bool, documents))


def test_blank_lines_within_a_document_are_learned(save):
    path = save("a.txt", b"a\n\nb\n\n" * 3)
    assert b"\n\n" in ray_bpe.train(path, vocab_size=258, split_size=2).vocab


def test_long_lines_are_counted_whole(save):
    assert read(save("a.txt", b"a" * 30_000), 1000)[0] == {b"a" * 30_000: 1}
    assert read(save("a.jsonl", jsonl("ab " * 1_700_000, "c")), 10**6)[0][b" ab"] == 1_699_999


def test_invalid_utf8_names_the_file_the_byte_and_the_option(save):
    with pytest.raises(RayBpeError, match=r"a\.txt is not valid UTF-8 at byte 2: .*--on-invalid"):
        read(save("a.txt", b"ab\xffab"))
    with pytest.raises(RayBpeError, match="at byte 3000:"):
        read(save("a.txt", b"ab " * 1000 + b"\xff"), 100)


@pytest.mark.parametrize("text", [rb"ab\ud800ab", b"ab\xffab"])
def test_invalid_text_in_a_record(text, save):
    path = save("a.jsonl", jsonl("ok") + b'{"text": "' + text + b'"}\n')
    with pytest.raises(RayBpeError, match=r"a\.jsonl, line 2 \(byte 15\).*--on-invalid"):
        read(path)
    words, totals = read(path, on_invalid="replace")
    assert (words, totals.replaced_records) == (count("ok", "ab\ufffdab"), 1)
    words, totals = read(path, on_invalid="skip")
    assert (words, totals.skipped_records) == (count("ok"), 1)


def test_invalid_text_in_parquet(save):
    path = save("a.parquet", {"text": [b"ok", None, b"ab\xffab"]})
    with pytest.raises(RayBpeError, match=r"a\.parquet, row 2, is not valid UTF-8"):
        read(path)
    assert read(path, on_invalid="replace")[0] == count("ok", "ab\ufffdab")
    assert read(path, on_invalid="skip")[0] == count("ok")


def test_totals_of_bad_input_are_reported_for_each_source(save, tmp_path, caplog):
    sources = [
        {"name": "a", "paths": save("a.txt", b"ab\xff\xffab")},
        {"name": "b", "paths": save("b.jsonl", jsonl("ab") + b"{oops\n")},
    ]
    ray_bpe.train(sources=sources, vocab_size=258, on_invalid="skip", output=tmp_path / "out")
    facts = run_record(tmp_path / "out")["sources"]
    assert (facts["a"]["skipped_bytes"], facts["b"]["skipped_records"]) == (2, 1)
    assert "skipped bytes: 2" in caplog.text


def test_side_fields_may_hold_anything(save):
    sides = [b"NaN", b"-Infinity", b'"x"', b"[1, {}]", b"1e999", b"9" * 5000, rb'"\ud800"', b"null"]
    path = save("a.jsonl", b"".join(b'{"text": "2020-01-01", "x": %s}\n' % s for s in sides))
    assert read(path)[0] == count(*["2020-01-01"] * len(sides))


def test_a_byte_order_mark_is_not_text(save):
    mark = b"\xef\xbb\xbf"
    assert read(save("a.txt", mark + b"hi"))[0] == count("hi")
    assert read(save("a.txt.gz", gzip.compress(mark + b"hi")))[0] == count("hi")
    assert read(save("a.jsonl", (mark + jsonl("hi")) * 2))[0] == count("hi", "hi")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_utf16_needs_the_option_and_says_so(name, save):
    text = "héllo 中文" if name == "a.txt" else '{"text": "héllo 中文"}\r\n'
    path = save(name, text.encode("utf-16"))
    with pytest.raises(RayBpeError, match="--encoding"):
        read(path)
    assert read(path, 3, encoding="utf-16")[0] == count("héllo 中文")


def test_what_another_encoding_cannot_decode_is_invalid_text(save):
    path = save("a.txt", b"caf\xe9 \x81x")
    with pytest.raises(RayBpeError, match="not valid CP1252"):
        read(path, encoding="cp1252")
    assert read(path, encoding="cp1252", on_invalid="replace")[0] == count("café \ufffdx")


def test_empty_records_are_skipped_and_counted(save):
    data = b'{"text": "a"}\r\n\r\n  \n{"text": null}\n{"text": ""}\r\n{"text": "b"}'
    for size in (1, 1000):
        words, totals = read(save("a.jsonl", data), size)
        assert (words, totals.documents, totals.empty_records) == (count("a", "b"), 2, 4)
    assert read(save("a.parquet", {"text": ["a", None, ""]}))[1].empty_records == 2


@pytest.mark.parametrize("on_invalid", ["error", "skip"])
def test_a_missing_field_lists_the_fields_there_are(on_invalid, save):
    record = {"body": "a", "meta": {"id": 1}}
    as_columns = {key: [value] for key, value in record.items()}
    for path in (save("a.jsonl", json.dumps(record).encode()), save("a.parquet", as_columns)):
        with pytest.raises(RayBpeError, match=r"'body', 'meta\.id'.*--text-field"):
            ray_bpe.train(path, vocab_size=300, on_invalid=on_invalid)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"text": "a"} {"text": "b"}', "one object a line"),
        (b"[1]", "is not a JSON object"),
        (b'{"text": 5}', "has no string"),
        (b'{"text": "a', "Unterminated string"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_a_bad_record_names_its_cause(data, cause, save):
    with pytest.raises(RayBpeError, match=f"line 1 .*{cause}"):
        read(save("a.json", data))


def test_a_nested_field(save):
    rows = [{"body": "a b"}, None, {"body": None}, {"body": "c"}]
    lines = "\n".join(json.dumps({"doc": row}) for row in rows).encode()
    for path in (save("a.jsonl", lines), save("a.parquet", {"doc": rows})):
        assert read(path, text_field="doc.body")[0] == count("a b", "c")
    assert read(save("b.jsonl", b'{"doc.body": "d"}'), text_field="doc.body")[0] == count("d")


@pytest.mark.parametrize(
    "kind", [pa.large_string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())], ids=str
)
def test_parquet_text_types(kind, save):
    path = save("a.parquet", {"n": [1, 2, 3], "text": pa.array(["a b", None, "é"], kind)})
    assert read(path)[0] == count("a b", "é")
    with pytest.raises(RayBpeError, match="holds int64, not text"):
        read(path, text_field="n")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_archives_of_several_members_and_truncated_ones(suffix, save, real_documents):
    text, compress = "".join(real_documents[:10]), COMPRESSORS[suffix]
    whole = compress(b"first ") + compress(text.encode())
    assert read(save(f"a.txt.{suffix}", whole), 1000)[0] == count("first " + text)
    for end in (len(whole) // 2, len(whole) - 1):
        path = save(f"cut.txt.{suffix}", whole[:end])
        with pytest.raises(RayBpeError, match=rf"cut\.txt\.{suffix} is truncated"):
            read(path)
        assert read(path, on_invalid="skip")[1].damaged_files == 1


def test_the_largest_archives_are_given_out_first(save):
    for name, size in {"a.txt": 15_000, "b.gz": 20_000, "c.gz": 9000, "d.gz": 30_000}.items():
        folder = save(name, bytes(size)).parent
    splits = plan_splits(whole_files(list_files([str(folder)], {})), ReadOptions(), 10_000)
    names = [segment.file.location.name for split in splits for segment in split.segments]
    assert names == ["d.gz", "b.gz", "a.txt", "a.txt", "c.gz"]


def test_truncated_parquet(save):
    path = save("b.parquet", save("a.parquet", {"text": ["a"] * 9}).read_bytes()[:-20])
    with pytest.raises(RayBpeError, match=r"b\.parquet is truncated"):
        read(path)
    assert read(path, 100, on_invalid="skip")[1].damaged_files == 1


def test_markers_are_ignored_and_the_rest_is_read(save, tmp_path):
    for marker in ("_SUCCESS", "x.crc", ".hidden", ".git/config", "_temporary/0/part.txt"):
        save(f"data/{marker}", b"marker")
    save("data/DATA.JSONL", jsonl("one"))
    save("data/sub/c4-train.json.gz", gzip.compress(jsonl("two")))
    save("data/__init__.py", b"three" + END.encode() * 9)
    (tmp_path / "data/link.txt").symlink_to(save("elsewhere/file.txt", b"four"))
    (tmp_path / "data/linked").symlink_to(save("other/file.txt", b"five").parent)
    odd = save("data/c[1].txt", b"six")
    for path in ("data", "data/", "data/*", "data/**"):
        assert read(f"{tmp_path}/{path}")[0] == count("one", "two", "three", "four", "five", "six")
    assert read(odd)[0] == count("six")


def test_the_format_can_be_given(save):
    assert read(save("a.data", jsonl("hi")), format="jsonl")[0] == count("hi")
    with pytest.raises(RayBpeError, match=r"is a \.7z file"):
        read(save("a.7z", b"hi"))


def test_no_input_is_an_error_before_any_worker_starts(save, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_bpe.jobs.lifecycle.started_engine", pytest.fail)
    with pytest.raises(RayBpeError, match="no file matches"):
        ray_bpe.train(tmp_path / "*.txt", vocab_size=300)
    with pytest.raises(RayBpeError, match="the corpus is empty"):
        ray_bpe.train(save("a.txt", b""), vocab_size=300)


def test_limits_are_refused_by_name(save, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 10_000)
    monkeypatch.setattr(limits, "MAX_PRETOKEN_BYTES", 5000)
    long = "a" * 20_000
    for path in (
        save("a.txt", long.encode()),
        save("a.jsonl", jsonl(long)),
        save("a.parquet", {"text": [long]}),
    ):
        for size in (100, 10**6):
            with pytest.raises(RayBpeError, match=r"limit.* for a record"):
                read(path, size)
    with pytest.raises(RayBpeError, match="a pretoken of 6,000 bytes, over the limit"):
        read(save("b.txt", b"a" * 6000))
    with pytest.raises(RayBpeError, match=r"vocab_size.*16777216"):
        ray_bpe.train(path, vocab_size=10**9)


def test_a_damaged_row_group_costs_only_itself(save):
    path = save("a.parquet", {"text": [letter * 500 for letter in "aabbccdd"]})
    start = pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset
    path.write_bytes((data := path.read_bytes())[:start] + b"\xff" * 9 + data[start + 9 :])
    for size in (50, 10**6):
        words, totals = read(path, size, on_invalid="skip")
        assert (words, totals.skipped_records) == (count(*(c * 500 for c in "aaccdd")), 2)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
def test_every_member_of_an_archive_is_read_or_reported(suffix, save, rng):
    texts = [hard_text(rng, 50) * 2000 + END for _ in range(3)]
    first, second, third = (COMPRESSORS[suffix](text.encode()) for text in texts)
    padded = first + second + b"\0" * 70_000 + third + b"\0" * 4
    assert read(save(f"a.txt.{suffix}", padded))[0] == count(*texts)
    path = save(f"b.txt.{suffix}", first + b"?" + second[1:] + third)
    with pytest.raises(RayBpeError, match="truncated or damaged"):
        read(path)
    words, totals = read(path, on_invalid="skip")
    assert (words, totals.damaged_files) == (count(texts[0]), 1)


def test_a_gzip_header_may_straddle_two_reads(save):
    first, second = (COMPRESSORS["gz"](text) for text in (b"one", b" two"))
    with_name_and_comment = second[:3] + b"\x18" + second[4:10] + b"name\0comment\0" + second[10:]
    for before_the_end in range(24):
        padded = first.ljust((1 << 16) - before_the_end, b"\0")
        assert read(save("a.txt.gz", padded + with_name_and_comment))[0] == count("one two")


@pytest.mark.parametrize("suffix", [*COMPRESSORS, "parquet"])
def test_an_archive_or_a_table_of_no_bytes_is_damaged(suffix, save):
    save("empty.txt", b"")
    folder = save("good.txt", b"ab").parent
    save(f"failed.{suffix}", b"")
    with pytest.raises(RayBpeError, match=rf"failed\.{suffix} is truncated"):
        read(folder)
    words, totals = read(folder, on_invalid="skip")
    assert (words, totals.damaged_files) == (count("ab"), 1)


def test_a_damaged_footer_never_loses_rows_in_silence(save, rng):
    path = save("a.parquet", {"id": list(range(6)), "text": list("abcdef")})
    data, refused = path.read_bytes(), 0
    footer = range(len(data) - 8 - pq.read_metadata(path).serialized_size, len(data) - 8)
    for position in footer:
        damaged = bytearray(data)
        damaged[position] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            assert read(path, 700)[1].documents == 6, position
        except RayBpeError:
            refused += 1
    assert 0 < refused < len(footer)


def test_two_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([["a"], ["b"]], names=["text", "text"]), tmp_path / "a.parquet")
    with pytest.raises(RayBpeError, match="two columns 'text'"):
        read(tmp_path / "a.parquet")


def test_a_text_field_for_plain_text_is_a_mistake(save):
    with pytest.raises(RayBpeError, match="--format"):
        ray_bpe.train(save("part-00000", b"body: a"), vocab_size=300, text_field="body")


def test_a_file_name_that_is_not_utf8(save):
    with pytest.raises(RayBpeError, match="rename"):
        ray_bpe.train(save("caf\udce9.txt", b"a").parent, vocab_size=300)


def test_row_groups_are_shared_out_by_size_not_by_rows(tmp_path, rng):
    path, schema = tmp_path / "a.parquet", pa.schema({"text": pa.string()})
    with pq.ParquetWriter(path, schema) as writer:
        for rows in [*([rng.randbytes(5000).hex()] for _ in range(10)), ["a"] * 10_000]:
            writer.write_table(pa.table({"text": rows}))
    reader = Reader(Pretokenizer(Recipe.of_pattern(GPT2), []))
    for segment in segments_of(
        list_files([str(path)], {}), ReadOptions(), path.stat().st_size // 5
    ):
        batches = reader.batches(segment, ReadOptions(), Totals())
        assert sum(batch.documents.total_bytes for batch in batches) <= 40_000
