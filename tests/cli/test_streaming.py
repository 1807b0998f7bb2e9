"""`encode`, `decode` and `tokenize` work in memory that does not follow a text's length."""

import subprocess
import sys

import pytest

import ray_bpe
from ray_bpe.errors import InputError
from ray_bpe.tokenizer import streaming

from helpers import CLI, END, ROOT, run_cli
from texts import hard_text

TOKENIZER = ROOT / "tests/fixtures/release-facc091/output"
# A child of pytest's would start with pytest's own peak.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[2:], stdout=open(sys.argv[1], "wb"), check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def in_reads(data, rng):
    at, reads = 0, []
    while at < len(data):
        reads.append(data[at : (at := at + rng.randint(1, 40))])
    return streaming.texts_of(reads, "the stream")


@pytest.mark.parametrize("settings", [{}, {"pattern": "deepseek3", "normalize": "nfc"}])
def test_streams_give_what_whole_texts_do(settings, corpus, rng):
    tokenizer = ray_bpe.train(corpus, vocab_size=400, bos_token="<s>", add_bos=True, **settings)
    for case in range(24):
        text = "".join(hard_text(rng, extra=[END, "<s>", "import"]) for _ in range(case))
        options = {"specials_as_text": case % 2, "add_special_tokens": case % 3}
        texts = in_reads(text.encode("utf-8-sig"), rng)
        line = b"".join(streaming.encoded(tokenizer._model, texts, **options))
        assert line.decode() == " ".join(map(str, tokenizer.encode(text, **options))) + "\n"
        ids = rng.choices(range(400), k=10 * case)
        texts = in_reads("\r\n ".join(map(str, ids)).encode(), rng)
        assert b"".join(streaming.decoded(tokenizer._model, texts)).decode() == tokenizer.decode(
            ids
        )


@pytest.mark.parametrize("ending", [b"\xffa", "中".encode()[:2]])
def test_a_bad_byte_is_placed_in_the_whole_stream(ending, rng):
    with pytest.raises(InputError, match="the stream is not valid UTF-8 at byte 300"):
        list(in_reads("中".encode() * 100 + ending, rng))


def test_a_pipe_can_be_named_as_the_file():
    ids = run_cli("encode", TOKENIZER, "/dev/stdin", input="a b").stdout.split()
    assert list(map(int, ids)) == ray_bpe.load(TOKENIZER).encode("a b")


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read in Linux's unit")
def test_a_long_text_takes_little_memory(real_documents, tmp_path):
    def megabytes(output, *args):
        command = [sys.executable, "-c", PEAK, tmp_path / output, *CLI, *args]
        return int(subprocess.run(command, capture_output=True, check=True).stdout) / 1000

    text = "".join(real_documents).encode()
    (tmp_path / "long.txt").write_bytes(text * (60_000_000 // len(text)))
    (tmp_path / "short.txt").write_bytes(text * 4)
    usual = megabytes("ids", "encode", TOKENIZER, tmp_path / "short.txt")
    assert megabytes("text", "decode", TOKENIZER, tmp_path / "ids") < usual + 100
    assert (tmp_path / "text").read_bytes() == text * 4
    assert megabytes("ids", "encode", TOKENIZER, tmp_path / "long.txt") < usual + 50
    flags = ["-o", tmp_path / "o", "--layout", "megatron", "--id-bits", "32"]
    assert megabytes("log", "tokenize", TOKENIZER, tmp_path / "long.txt", *flags) < usual + 200


def test_ids_are_parsed_as_python_splits_them(rng):
    words = ["0", "7", "007", "49999", "9" * 18] * 9 + ["9" * 19, "-1", "1.5", "x", "é"]
    for _ in range(300):
        chosen = rng.choices(words, k=rng.randrange(6))
        text = "".join(rng.choice([" ", "\n", "\r\n", "\t ", "\xa0"]) + word for word in chosen)
        step = rng.randint(1, 30)
        parsed = streaming.ids_of(text[at : at + step] for at in range(0, len(text), step))
        if all(word.isdigit() and len(word) < 19 for word in chosen):
            assert [i for ids in parsed for i in ids.tolist()] == list(map(int, text.split()))
        else:
            with pytest.raises(InputError, match="is not an id"):
                list(parsed)
