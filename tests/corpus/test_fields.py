"""Lists, several fields and kept fields give the same in every format, at any split size."""

import pyarrow as pa
import pytest

from ray_bpe import RayBpeError
from ray_bpe.corpus import columns
from ray_bpe.corpus.totals import Totals, check_totals

from tabular import ALL, COLUMNAR, NESTING, batches, read, save
from texts import hard_text


def chats(rng):
    def text():
        return rng.choice([None, "", hard_text(rng, 5), hard_text(rng, 9)])

    def message():
        return rng.choice(
            [None, *[{"role": "user", "content": text(), "parts": [[text()], []]}] * 4]
        )

    def messages():
        return rng.choice([None, *[[message() for _ in range(rng.randrange(4))]] * 4])

    return [
        {"id": i, "title": text(), "meta": {"url": f"u{i}"}, "messages": messages()}
        for i in range(40)
    ]


@pytest.mark.parametrize("suffix", NESTING)
@pytest.mark.parametrize("size", [37, 10**9])
def test_each_element_and_field_is_a_document_in_order(suffix, size, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_BYTES", rng.choice([20, 1 << 20]))
    records, expected = chats(rng), []
    for record in records:
        messages = [message or {} for message in record["messages"] or ()]
        texts = [message.get("content") for message in messages] + [record["title"]]
        texts += [text for m in messages for part in m.get("parts", ()) for text in part]
        expected += [(text or "", record["id"]) for text in texts]
    fields = ["messages[].content", "title", "messages[].parts[][]"]
    path = save(tmp_path / f"a.{suffix}", records)
    documents, totals, kept = read(path, size, ("meta.url", "id"), text_field=fields)
    assert documents == [text for text, _ in expected]
    assert totals.empty_records == documents.count("")
    spelled = str if suffix == "jsonl" else int
    assert kept.to_pylist() == [{"meta.url": f"u{i}", "id": spelled(i)} for _, i in expected]


@pytest.mark.parametrize("suffix", NESTING)
@pytest.mark.parametrize("field", ["messages", "messages[]", "messages[].body", "messages.content"])
def test_a_wrong_path_into_a_list_shows_the_right_one(field, suffix, tmp_path):
    path = save(tmp_path / f"a.{suffix}", [{"messages": [{"content": "a"}]}])
    with pytest.raises(RayBpeError, match=r"'messages\[\]\.content'"):
        read(path, text_field=field)


def test_json_may_lack_a_field_here_and_there_but_not_everywhere(tmp_path):
    records = [{"m": [{"tool": 1}, {"content": "a"}]}, {"m": [], "title": "b"}]
    path = save(tmp_path / "a.jsonl", records)
    assert read(path, text_field="m[].content")[0] == ["", "a"]
    documents, totals, _ = read(path, text_field=["m[].content", "titel"], on_invalid="skip")
    assert documents[:2] == ["", "a"]
    with pytest.raises(RayBpeError, match="no record of the corpus has the field 'titel'"):
        check_totals("default", totals)


@pytest.mark.parametrize("suffix", COLUMNAR)
def test_columns_of_every_layout(suffix, tmp_path):
    word = pa.dictionary(pa.int8(), pa.string())
    table = pa.table(
        {
            "map": pa.array([[("k", 1)], None] * 4, pa.map_(pa.string(), pa.int8())),
            "a.b": pa.array([["x", "y"], ["z", None]] * 4, pa.list_(pa.string(), 2)),
            "a": pa.array([{"b": ["p"]}, None] * 4, pa.struct({"b": pa.large_list(word)})),
            "view": pa.array([["v"], ["w"]] * 4, pa.list_(pa.string_view())),
            "kind": pa.array(["k", None] * 4, word),
        }
    )
    path = save(tmp_path / f"a.{suffix}", table)
    documents, _, kept = read(
        path, 50, ("kind", "a", "map", "view"), text_field=["a.b[]", "view[]"]
    )
    assert documents == ["x", "y", "v", "z", "", "w"] * 4
    assert kept.schema.field("kind").type == pa.string()
    rows = table.select(kept.column_names).to_pylist()
    assert kept.to_pylist() == [row for row in rows for _ in range(3)]
    assert read(save(path, table.drop_columns("a.b")), text_field="a.b[]")[0] == ["p"] * 4


@pytest.mark.parametrize("suffix", COLUMNAR)
def test_a_dictionary_in_a_list_is_expanded_a_little_at_a_time(suffix, tmp_path):
    values = pa.DictionaryArray.from_arrays([0] * 400, ["word " * 20_000])
    table = pa.table({"texts": pa.ListArray.from_arrays(range(0, 401, 2), values)})
    found = batches(save(tmp_path / f"a.{suffix}", table, 1000), Totals(), text_field="texts[]")
    sizes = [batch.documents.total_bytes for batch in found]
    assert sum(sizes) == 400 * 100_000 and max(sizes) < 2 << 20


@pytest.mark.parametrize("suffix", ALL)
def test_empty_text_is_a_document_and_skipped_text_is_none(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    texts = [b"", b"a", b"b\xff", None, b"c"]
    if suffix not in COLUMNAR:
        texts = ["", "a", "b?", None, "c"]
    save(path, [{"id": str(i), "text": text} for i, text in enumerate(texts)])
    if suffix not in COLUMNAR:
        path.write_bytes(path.read_bytes().replace(b"?", b"\xff") + b"\n\n")
    documents, totals, kept = read(path, 9, ["id"], on_invalid="skip")
    assert (documents, kept["id"].to_pylist()) == (["", "a", "", "c"], list("0134"))
    assert totals.skipped_records == 1
    assert read(path, 9, ["id"], on_invalid="replace")[0] == ["", "a", "b\ufffd", "", "c"]
    with pytest.raises(RayBpeError, match=r"(line|row) \d.*--on-invalid"):
        read(path)


def test_json_values_are_kept_as_strings_whichever_parser_reads_them(tmp_path):
    values = ["é", None, 2**70, 0.5, True, {"a": [1, "é"]}]
    records = [{"text": "a", "v": v, "x": x} for x in (0, float("nan")) for v in values]
    kept = read(save(tmp_path / "a.jsonl", records), 1, ["v"])[2]["v"]
    assert kept.type == pa.string()
    assert kept.to_pylist() == ["é", None, str(2**70), "0.5", "true", '{"a":[1,"é"]}'] * 2


@pytest.mark.parametrize("suffix", ALL)
def test_an_unknown_field_cannot_be_kept(suffix, tmp_path):
    path = save(tmp_path / f"a.{suffix}", [{"id": 1, "text": "a"}])
    with pytest.raises(RayBpeError, match=r"has no (field|column) 'di' .*'id'.*--keep"):
        read(path, keep=["di"])
    with pytest.raises(RayBpeError, match="keep the whole list"):
        read(path, keep=["id[]"])


def test_a_kept_field_that_some_json_lacks_can_be_null(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b", "id": "1"}])
    for on_invalid in ("replace", "skip"):
        documents, totals, kept = read(path, keep=["id"], on_invalid=on_invalid)
        assert (documents, kept["id"].to_pylist()) == (["a", "b"], [None, "1"])
        assert totals.replaced_records == 1


def test_plain_text_has_nothing_to_keep(tmp_path):
    (tmp_path / "a.txt").write_text("id: 1")
    with pytest.raises(RayBpeError, match=r"--keep is set, but .*a\.txt is read as plain text"):
        read(tmp_path / "a.txt", keep=["id"])
