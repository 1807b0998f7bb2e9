"""`where` keeps the same records in every format, and Parquet skips what it rules out."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ray_bpe
from ray_bpe import RayBpeError
from ray_bpe.errors import ConfigError
from ray_bpe.settings.config import make_config

from helpers import run_cli, run_record
from tabular import ALL, read, save

NAN = float("nan")
FILTERS = [
    ({"lang": "en"}, lambda r: r["lang"] == "en"),
    ({"lang": ["no", "é", None]}, lambda r: r["lang"] != "en"),
    ({"lang": {"not": "en"}}, lambda r: r["lang"] != "en"),
    ({"lang": None}, lambda r: r["lang"] is None),
    ({"lang": {"not": None}}, lambda r: r["lang"] is not None),
    ({"lang": {"min": "f"}}, lambda r: r["lang"] in ("no", "é")),
    ({"score": {"min": 0.5}}, lambda r: r["score"] in (0.5, 0.9)),
    ("score: {max: 2e-1}", lambda r: r["score"] == 0.1),
    ({"score": {"above": 0.1, "below": 0.9}}, lambda r: r["score"] == 0.5),
    ({"score": {"not": 0.5}}, lambda r: r["score"] != 0.5),
    ({"n": {"max": 7.5}, "ok": True}, lambda r: r["n"] <= 7 and r["ok"]),
    ({"big": 2**60 + 3}, lambda r: r["n"] == 3),
    (["n: {min: 3}", "{n: {below: 9}, ok: false}"], lambda r: 3 <= r["n"] < 9 and not r["ok"]),
]


@pytest.mark.parametrize("suffix", ALL)
def test_a_filter_keeps_what_python_would(suffix, tmp_path, rng):
    records = [
        {
            "text": f"t{n}",
            "n": n,
            "big": 2**60 + n,
            "ok": rng.random() < 0.5,
            "lang": rng.choice(["en", "en", "no", "é", None]),
            "score": rng.choice([0.1, 0.5, 0.5, 0.9, NAN, None]),
        }
        for n in range(30)
    ]
    path = save(tmp_path / f"a.{suffix}", records, rows=3)
    for where, passes in FILTERS:
        expected = [record["text"] for record in records if passes(record)]
        size = rng.choice([path.stat().st_size // 3, 10**9])
        documents, totals, _ = read(path, size, where=where)
        assert (documents, totals.filtered_records) == (expected, 30 - len(expected)), where


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_columns_of_other_types(suffix, tmp_path):
    days = [datetime.datetime(2024, 1, day) for day in (1, 2, 3)]
    table = pa.table(
        {
            "text": list("abc"),
            "float": pa.array([0.1, 0.9, 1], pa.float32()),
            "decimal": [decimal.Decimal(text) for text in ("0.1", "0.3", "0.7")],
            "label": pa.array(["x", "y", "y"]).dictionary_encode(),
            "unsigned": pa.array([1, 2**63, 2**64 - 1], pa.uint64()),
            "day": [day.date() for day in days],
            "time": pa.array(days, pa.timestamp("ns", "UTC")),
            "meta": [None, {"url": "u"}, {"url": "v"}],
            "tags": [None, [], ["t"]],
        }
    )
    path = save(tmp_path / f"a.{suffix}", table, rows=1)
    for where in (
        "float: {min: 0.9}",
        "decimal: [0.3, 0.7]",
        "label: y",
        "unsigned: {above: 1}",
        "day: {min: 2024-01-02}",
        "time: {min: 2024-01-02}",
        "time: {above: 2024-01-01T23:00:00+02:00}",
        "meta.url: {not: null}",
        "tags: {not: null}",
    ):
        assert read(path, where=where)[0] == ["b", "c"], where
    with pytest.raises(RayBpeError, match="dates like 2024-01-31"):
        read(path, where="day: yesterday")


def test_row_groups_that_are_ruled_out_are_not_read(tmp_path):
    path = save(tmp_path / "a.parquet", [{"text": c * 99, "n": i} for i, c in enumerate("abcdef")])
    data, group = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(0)
    for chunk in map(group.column, range(2)):
        data[chunk.dictionary_page_offset : chunk.data_page_offset + 9] = b"\xff" * (
            chunk.data_page_offset + 9 - chunk.dictionary_page_offset
        )
    path.write_bytes(data)
    documents, totals, _ = read(path, where={"n": {"min": 4}})
    assert (documents, totals.filtered_records) == (["e" * 99, "f" * 99], 4)
    with pytest.raises(RayBpeError, match="damaged"):
        read(path, where={"n": {"min": 2}})


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"lang": "fr"}, "the filter leaves the corpus no text, and takes out 2 records"),
        ({"langauge": {"not": "fr"}}, r"no (record .*|column) 'langauge'"),
        ("lang: no", "'lang', which `where` compares with False: .*text in quotes"),
    ],
)
def test_a_filter_that_cannot_be_meant_is_an_error(suffix, where, message, tmp_path):
    path = save(tmp_path / f"a.{suffix}", [{"text": "ab", "lang": "no"}] * 2)
    with pytest.raises(RayBpeError, match=message):
        ray_bpe.train(path, where=where, vocab_size=258)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_comparison_is_never_code(suffix, tmp_path):
    with pytest.raises(RayBpeError, match=r"a comparison like \{min: 0\.5\}"):
        read(save(tmp_path / f"a.{suffix}", [{"text": "a", "n": 1}]), where={"n": ">= 0"})


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_dates_in_text_must_be_written_year_first(suffix, tmp_path):
    path, where = tmp_path / f"a.{suffix}", "day: {min: 2024-01-01}"
    days = ["2023-12-31", "2024-01-05T10:00:00Z", None]
    assert (
        read(save(path, [{"text": day, "day": day} for day in days]), where=where)[0] == days[1:2]
    )
    with pytest.raises(RayBpeError, match=r"has '05/01/2024' in 'day'.*dates like"):
        read(save(path, [{"text": "a", "day": "05/01/2024"}]), where=where)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("score > 3", "is no YAML mapping"),
        ("a: !!python/name:os.system", "is no YAML mapping"),
        ({"meta": {"lang": "en"}}, r"a nested field is written meta\.NAME"),
        ("lang: [en, no]", "YAML reads a bare no as false"),
        ("{lang: en, lang: de}", "given twice"),
        ({"n": {"min": [1]}}, "must be one number"),
        ({"n": []}, "cannot be compared"),
        ({"n": NAN}, "cannot be compared"),
        ({"m[].role": "user"}, "within a list"),
    ],
)
def test_a_malformed_filter_is_refused(where, message):
    with pytest.raises(ConfigError, match=message):
        make_config(sources=[{"name": "a", "paths": "a", "where": where}])


@pytest.mark.parametrize("typed", ["010", "0x10", "1:30", "08"])
def test_a_value_is_compared_as_it_was_typed(typed, tmp_path):
    cells = ["8", "16", "90", "10", "010", "0x10", "1:30", "08"]
    path = save(tmp_path / "a.csv", [{"text": cell, "n": cell} for cell in cells])
    (config := tmp_path / "a.yaml").write_text(f"where: {{n: [{typed}]}}")
    for where in (f"n: {typed}", make_config(config).where):
        assert read(path, where=where)[0] == [typed]


def test_digits_are_in_order_as_text_only_if_they_are_as_many(tmp_path):
    path = save(tmp_path / "a.csv", [{"text": n, "n": n} for n in ("009", "011", "9")])
    with pytest.raises(RayBpeError, match="has '9' in 'n', which `where` compares with '010'"):
        read(path, where="n: {min: 010}")
    assert read(path, where="n: {min: 010}", on_invalid="skip")[0] == ["011"]


def test_plain_text_cannot_be_filtered(tmp_path):
    save(tmp_path / "a.jsonl", [{"text": "a", "n": 1}])
    (tmp_path / "b.txt").write_text("b" * 99)
    with pytest.raises(ConfigError, match=r"`where` is set, but .*b\.txt is read as plain text"):
        read(tmp_path, where={"n": 1})


@pytest.fixture
def dataset(tmp_path):
    records = [{"text": "ab ab", "lang": "en"}, *[{"text": "xy xy", "lang": "de"}] * 3]
    return save(tmp_path / "a.parquet", records)


def test_the_filter_is_reported_and_is_part_of_the_counts(dataset, tmp_path):
    def train(where, **settings):
        source = {"name": "web", "where": where, **settings.pop("source", {})}
        return ray_bpe.train(sources=[source], vocab_size=258, **settings).vocab

    counts, paths = tmp_path / "counts", {"paths": dataset}
    ray_bpe.count(sources=[{"name": "web", "where": {"lang": "en"}, **paths}], output=counts)
    assert b"ab" in train({"lang": ["en"]}, counts=counts, output=tmp_path / "out")
    assert run_record(tmp_path / "out")["sources"]["web"]["filtered_records"] == 3
    for where, source in (({"lang": "de"}, {}), ({}, {}), (None, paths)):
        with pytest.raises(ConfigError, match="counts of 'web' were made with where"):
            train(where, counts=counts, source=source)
    with pytest.raises(ConfigError, match="counts of 'web' were made with where"):
        ray_bpe.train(counts=counts, where="lang: de", vocab_size=258)
    assert b"xy" in train({"lang": "de"}, source=paths, checkpoint=counts)


def test_eval_filters_too_and_python_gives_its_report(dataset, tmp_path):
    tokenizer = ray_bpe.train(dataset, vocab_size=258, output=tmp_path / "out")
    result = run_cli("eval", tmp_path / "out", "--input", dataset, "--where", "lang: de", "--json")
    report = ray_bpe.evaluate(tmp_path / "out", dataset, where={"lang": "de"})
    assert report == json.loads(result.stdout)
    assert report["sources"][str(dataset)]["filtered_records"] == 1
    (figures,) = ray_bpe.evaluate([tokenizer], dataset, where={"lang": "de"})["tokenizers"]
    assert figures["total"]["tokens"] == 3 * len(tokenizer.encode("xy xy"))
    assert figures["name"] == repr(tokenizer)


def test_tokenize_filters_too_and_python_gives_its_manifest(dataset, tmp_path):
    tokenizer = ray_bpe.train(dataset, vocab_size=258, output=tmp_path / "out")
    settings = {"where": {"lang": "en"}, "layout": "datatrove", "output": tmp_path / "shards"}
    manifest = ray_bpe.tokenize(tmp_path / "out", dataset, **settings)
    assert (manifest["documents"], manifest["tokens"]) == (1, len(tokenizer.encode("ab ab")) + 1)
    assert manifest.items() <= json.loads((tmp_path / "shards/manifest.json").read_text()).items()
    with pytest.raises(ConfigError, match="give its URL"):
        ray_bpe.tokenize(tokenizer, dataset, **settings)


def as_lines(records, folder):
    (folder / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "a.jsonl"


def test_an_undated_record_is_not_below_a_date(tmp_path):
    path = as_lines([{"text": "dated", "d": "2020-01-01"}, {"text": "undated", "d": ""}], tmp_path)
    assert read(path, where={"d": {"below": "2023-01-01"}})[0] == ["dated"]


@pytest.mark.parametrize(
    ("records", "settings", "cause"),
    [
        (
            [{"text": "ab", "d": "2024-01-31 23:00:00"}],
            {"where": {"d": {"min": "2024-01-31T12:00:00"}}},
            "compares with",
        ),
        (
            [{"text": "ab", "meta": None}, {"text": "cd", "meta": {"kind": "spam"}}],
            {"where": {"meta.knd": {"not": "spam"}}},
            "meta.knd",
        ),
        ([{"t": "ab", "m": {"c": "cd"}}], {"text_field": ["t", "m[].c"]}, "no list"),
        ([{"t": "ab", "m": ["cd"]}], {"text_field": ["t", "m[].c"]}, "bare text"),
    ],
)
def test_what_would_be_misread_is_an_error(records, settings, cause, tmp_path):
    with pytest.raises(RayBpeError, match=cause):
        ray_bpe.train(as_lines(records, tmp_path), vocab_size=258, **settings)


def test_a_frames_column_names_are_not_taken_for_texts():
    class Frame(list):
        columns = ("text",)

    with pytest.raises(RayBpeError, match="pass its text column"):
        ray_bpe.train(texts=[Frame(["text"])], vocab_size=258)
