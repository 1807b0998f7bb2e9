"""The kernel for CSV's usual rows changes no document, total or error of Python's parser."""

import csv
import io

import pytest

from ray_bpe import RayBpeError
from ray_bpe.corpus import blocks, delimited

from tabular import read

CELLS = ["", " ", "a", "é 中", "text", 'say "no"', "a,b\tc", "1\n2", "3\r\n4", "5\r6", "x" * 150]
FAULTS = [b'"', b",", b"\t", b"\n", b"\r", b"\xff", b"\n\n", b"\xef\xbb\xbf", b"\xe2\x80\x83"]


def table(rng, separator):
    header = rng.choice([["text"], ["id", "text"], ["text", "id"], ["a", "text", "b"]])
    rows = [header if rng.random() < 0.03 else rng.choices(CELLS, k=len(header)) for _ in range(30)]
    ending, quoting = rng.choice(["\n", "\r\n"]), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(
        [header, *rows]
    )
    data = bytearray(text.getvalue().encode())
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.randrange(20, len(data))
        data[at : at + rng.randrange(2)] = rng.choice(FAULTS)
    return data[: len(data) - rng.choice([0, 0, 1])]


def outcome(path, **settings):
    try:
        return read(path, **settings)
    except RayBpeError as error:
        return str(error)


@pytest.mark.parametrize(("suffix", "separator"), [("csv", ","), ("tsv", "\t")])
def test_it_reads_as_pythons_parser_does(suffix, separator, rng, tmp_path, monkeypatch):
    path, taken, usual_rows = tmp_path / f"a.{suffix}", [], delimited.usual_rows
    for _ in range(300):
        path.write_bytes(table(rng, separator))
        monkeypatch.setattr(blocks, "BLOCK_BYTES", rng.choice([40, 200, 1 << 20]))
        settings = {"on_invalid": rng.choice(["error", "skip", "replace"])}
        monkeypatch.setattr(
            delimited, "usual_rows", lambda *given: taken.append(usual_rows(*given)) or taken[-1]
        )
        ours = outcome(path, **settings)
        monkeypatch.setattr(delimited, "usual_rows", lambda *_: None)
        assert ours == outcome(path, **settings), path.read_bytes()
    assert sum(rows.texts.size for rows in taken) > 1000
