"""Time `ray-bpe tokenize` against gigatoken and datatrove, as whole processes.

    python benchmarks/tokenizing.py CORPUS.txt... [--runs 3] [--tokenizer FOLDER]

Documents in a corpus are separated by <|endoftext|>. Without --tokenizer, each corpus gets one of
50,000 tokens that is trained on it. gigatoken keeps its ids in memory and writes nothing. datatrove
is slow, so it gets the start of the corpus, as JSON Lines. It fails if the token counts differ.
datatrove needs orjson.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness import CLI, measure, print_machine, print_table, train

END = "<|endoftext|>"
GIGATOKEN = f"""
import pathlib, sys, awkward, gigatoken
tokenizer, corpus, result = sys.argv[1:]
source = gigatoken.TextFileSource([corpus], separator={END.encode()!r})
ids = gigatoken.Tokenizer(tokenizer).encode_files(source)
pathlib.Path(result).write_text(str(awkward.sum(awkward.num(ids))))
"""
DATATROVE = """
import sys
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer
tokenizer, folder, output = sys.argv[1:]
MegatronDocumentTokenizer(output, tokenizer_name_or_path=tokenizer).run(JsonlReader(folder).run())
"""


def timed(command):
    """Return a whole process's seconds, its CPU seconds and its peak megabytes."""
    before = sum(os.times()[2:4])
    measured = measure(command)
    return measured.seconds, sum(os.times()[2:4]) - before, measured.megabytes


def write_start(corpus, folder, megabytes):
    """Write the first documents as JSON Lines, and return their size."""
    with corpus.open("rb") as file:
        documents = file.read(int(megabytes * 1e6)).decode(errors="ignore").split(END)
    folder.mkdir()
    (folder / "start.jsonl").write_text("".join(json.dumps({"text": d}) + "\n" for d in documents))
    return sum(len(document.encode()) for document in documents)


def compare(corpus, options, scratch):
    """Return a row for each program."""
    folder, output, size = options.tokenizer, scratch / "shards", corpus.stat().st_size
    if not folder:
        train(corpus, folder := scratch / "tokenizer")
    tokenizer = folder / "tokenizer.json"
    start_size = write_start(corpus, scratch / "start", options.datatrove_megabytes)

    def ours(inputs=corpus):
        shutil.rmtree(output, ignore_errors=True)
        return timed([*CLI, "tokenize", folder, inputs, "-o", output, "--layout", "megatron"])

    def gigatoken():
        return timed([sys.executable, "-c", GIGATOKEN, tokenizer, corpus, scratch / "tokens"])

    ours(scratch / "start")  # compiles the kernels
    # They take turns, so that a slow spell of the machine hurts both.
    turns = [(ours(), gigatoken()) for _ in range(options.runs)]
    manifest = json.loads((output / "manifest.json").read_text())
    if manifest["tokens"] - manifest["documents"] != int((scratch / "tokens").read_text()):
        sys.exit(f"gigatoken found another number of tokens in {corpus}.")
    own, theirs = (map(median, zip(*runs, strict=True)) for runs in zip(*turns, strict=True))
    slow = timed([sys.executable, "-c", DATATROVE, tokenizer, scratch / "start", scratch / "out"])
    results = {"ray_bpe": (size, own), "gigatoken": (size, theirs), "datatrove": (start_size, slow)}
    return [
        [corpus.name, name, f"{read / 1e6:,.0f}", f"{seconds:.1f}", f"{cpu:.1f}", f"{peak:,.0f}"]
        for name, (read, (seconds, cpu, peak)) in results.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpora", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=3, help="the median counts")
    parser.add_argument("--tokenizer", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("--datatrove-megabytes", type=float, default=20)
    options = parser.parse_args()
    print_machine()
    rows = []
    for corpus in options.corpora:
        with tempfile.TemporaryDirectory() as scratch:
            rows += compare(corpus, options, Path(scratch))
    print_table(["Corpus", "Program", "MB read", "Seconds", "CPU seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
