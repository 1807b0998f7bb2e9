"""Small files that are read together give what each gives alone."""

import gzip
import json
import os
import threading

import fsspec
import pytest
import tokenizers
from fsspec.implementations.local import LocalFileSystem

import ray_bpe
from ray_bpe import RayBpeError
from ray_bpe.corpus import blocks, small_files, splits
from ray_bpe.errors import ChangedFileError

from helpers import END, run_record, tokenizer_files
from tabular import write_all
from texts import hard_text


def content(rng, kind):
    text = hard_text(rng, rng.randrange(1, 60)) + rng.choice(["", f"{END}more"])
    record = json.dumps({"text": text}).encode()
    if kind == "txt":
        return rng.choice([b"", b"", b"\xef\xbb\xbf"]) + b"So " + text.encode()
    return {"json": record, "jsonl": record + b"\n" + record, "txt.gz": gzip.compress(b"packed")}[
        kind
    ]


def outcome(folder, output, **settings):
    try:
        ray_bpe.train(folder, vocab_size=400, output=output, no_checkpoint=True, **settings)
    except RayBpeError as error:
        return str(error)
    return tokenizer_files(output), run_record(output)["sources"]


@pytest.mark.parametrize("on_invalid", ["error", "skip", "replace"])
@pytest.mark.parametrize("kinds", [["txt"], ["txt", "txt.gz"], ["json", "jsonl"]])
@pytest.mark.parametrize("ending", [b"", b"\xe4\xb8"])
def test_together_as_alone(kinds, on_invalid, ending, rng, tmp_path, monkeypatch):
    chosen = enumerate(rng.choices(kinds, k=60))
    files = {f"{number:02}.{kind}": content(rng, kind) for number, kind in chosen}
    files[rng.choice([name for name in files if name.endswith(kinds[0])])] += ending
    write_all(tmp_path / "corpus", files)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    settings = {"on_invalid": on_invalid, "workers": 1}
    together = outcome(tmp_path / "corpus", tmp_path / "together", **settings)
    monkeypatch.setattr(splits, "SMALL_FILE_BYTES", 0)
    assert together == outcome(tmp_path / "corpus", tmp_path / "alone", **settings)
    assert isinstance(together, str) == (bool(ending) and on_invalid == "error")


def test_one_that_changes_after_the_listing_stops_the_run(tmp_path, monkeypatch):
    write_all(tmp_path, {f"{number}.txt": "some text" for number in range(9)})
    contents = small_files._contents

    def after_a_change(files):
        (tmp_path / "5.txt").write_text("same size")
        os.utime(tmp_path / "5.txt", (1, 1))
        return contents(files)

    monkeypatch.setattr(small_files, "_contents", after_a_change)
    with pytest.raises(ChangedFileError, match=r"5\.txt"):
        ray_bpe.train(tmp_path, vocab_size=260)


def test_a_worker_has_32_requests_under_way(tmp_path):
    write_all(tmp_path, {f"{number:02}.txt": f"text {number}" for number in range(64)})
    meeting = threading.Barrier(32, timeout=30)

    class Distant(LocalFileSystem):
        protocol = "distant"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path).rpartition("distant:")[2].replace("///", "/")

        def _open(self, path, *args, **options):
            if is_counting.is_set():
                meeting.wait()
            return super()._open(path, *args, **options)

    is_counting, contents = threading.Event(), small_files._contents
    fsspec.register_implementation("distant", Distant, clobber=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(small_files, "_contents", lambda files: is_counting.set() or contents(files))
        tokenizer = ray_bpe.train(f"distant://{tmp_path}", vocab_size=260, workers=1)
    assert b"text" in tokenizer.vocab


def test_an_indented_object_is_no_json_line(tmp_path):
    write_all(tmp_path, {f"{number}.jsonl": '{\n"text": "a"\n}' for number in range(5)})
    with pytest.raises(RayBpeError, match=r"0\.jsonl"):
        ray_bpe.train(tmp_path, vocab_size=260, format="jsonl")


def test_an_error_in_encoding_names_its_file(tmp_path):
    files = {f"{number}.txt": "a" + "b" * (number == 5) for number in range(9)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(path := str(tmp_path / "tokenizer.json"))
    corpus, output = write_all(tmp_path / "corpus", files), tmp_path / "out"
    with pytest.raises(RayBpeError, match=r"5\.txt has the byte 0x62"):
        ray_bpe.tokenize(path, corpus, layout="megatron", no_eos=True, output=output)
