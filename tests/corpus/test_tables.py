"""Count tables as people save them give the clean table's counts, or a message with the cause."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_bpe.counts import tables
from ray_bpe.counts.tables import read_table
from ray_bpe.errors import InputError
from ray_bpe.storage.location import Location


def read(tmp_path, text, name="t.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return rows_in(tmp_path / name)


def rows_in(path, encoding="utf-8", **options):
    batches = read_table(Location.of(path), encoding, **options)
    return [row for s, counts in batches for row in zip(s.to_list(), counts.tolist(), strict=True)]


@pytest.mark.parametrize("number", ["50", "50.0", "50.00", '"50,0"', " 50 ", "+50", "5e+01"])
def test_spellings_of_a_whole_number(number, tmp_path):
    assert read(tmp_path, f"word,count\n;a,{number}\n") == [(b";a", 50)]


@pytest.mark.parametrize("number", ["1.000", '"1,000"', "50.5", "1.23457E+11", "9e+19", "", "NaN"])
def test_a_count_that_is_ambiguous_or_rounded_is_refused(number, tmp_path):
    with pytest.raises(InputError, match=r"line 2 .*not a plain whole number"):
        read(tmp_path, f"word,count\na,{number}\n")


@pytest.mark.parametrize("start", ["\ufeff", "\r\n\r\n", "sep=,\r\n", ",\r\n"])
def test_what_spreadsheets_put_before_the_header(start, tmp_path):
    assert read(tmp_path, f'{start}"Word","Count"\r\na,1\r\n') == [(b"a", 1)]


@pytest.mark.parametrize(
    ("name", "separator"), [("t.csv", ";"), ("t.csv", "\t"), ("t.csv", "|"), ("t.tsv", ",")]
)
def test_another_separator_is_named(name, separator, tmp_path):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, f"word{separator}count\na{separator}1\n", name)
    assert f"has the separator {separator!r}" in str(refusal.value)


def test_batches_lose_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_BATCH_ROWS", 7)
    rows = [(f"é\r\n{i}" * (i % 3), i % 5) for i in range(50)]
    lines = ["word,count", *(f'"{word}",{count}' for word, count in rows)]
    (tmp_path / "t.csv").write_bytes("\r\n".join(lines).encode("utf-16"))
    table = pa.table(list(zip(*rows, strict=True)), ["word", "count"])
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=20)
    expected = [(word.encode(), count) for word, count in rows if word and count]
    assert rows_in(tmp_path / "t.csv", "utf-16") == rows_in(tmp_path / "t.parquet") == expected


def test_an_open_quote_does_not_take_in_the_whole_file(tmp_path):
    (path := tmp_path / "t.csv").write_text("word,count\n" + "a,1\n" * 1000)
    assert len(rows_in(path, record_limit=100)) == 1000
    path.write_text('word,count\n"' + "a,1\n" * 1000)
    with pytest.raises(InputError, match=r"over the limit.*quotes"):
        rows_in(path, record_limit=100)
