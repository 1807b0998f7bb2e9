"""Time SentencePiece's BPE against that library, as whole processes, with Llama 2's settings.

    python benchmarks/sentencepiece_bpe.py CORPUS.txt... [--runs 3] [--vocab-size 50000]

Both trainers take every line as it stands, so SentencePiece is told to drop no long one. It aborts
on a word of over 65,535 characters, so the lines that could hold one are left out for both. This
fails if the pieces or their scores differ.

Then Mistral's model, from the wheel of mistral-common, encodes the documents between <|endoftext|>.
SentencePiece is slow, so it gets the start of the corpus, on which the ids must be equal. It and
gigatoken, if that is installed, keep their ids in memory and write nothing.
"""

import argparse
import importlib.util
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import CLI, compile_kernels, measure, median, print_machine, print_table, train
from tokenizing import END, GIGATOKEN

from sentencepiece_cases import LLAMA_2, mistral_model, pieces_of

LONGEST_WORD = 65_535
TRAIN = f"""
import sys, sentencepiece
corpus, prefix, size = sys.argv[1:]
sentencepiece.SentencePieceTrainer.train(
    input=corpus, model_prefix=prefix, vocab_size=size, model_type="bpe", num_threads=2,
    max_sentence_length=1 << 30, minloglevel=2, **{LLAMA_2},
)
"""
ENCODE = f"""
import pathlib, sys, numpy, sentencepiece
model, corpus, result = sys.argv[1:]
documents = list(filter(None, pathlib.Path(corpus).read_bytes().split({END.encode()!r})))
processor = sentencepiece.SentencePieceProcessor(model_file=model)
ids = processor.encode(documents, out_type="numpy", num_threads=2)
numpy.concatenate(ids).astype("<u2").tofile(result)
"""


def without_long_words(corpus, file):
    with corpus.open("rb") as lines, file.open("wb") as kept:
        for line in lines:
            if len(line) < LONGEST_WORD or max(map(len, line.split(b" "))) < LONGEST_WORD - 1024:
                kept.write(line)
    return file


def training(corpus, options, scratch):
    text, size = without_long_words(corpus, scratch / "lines.txt"), options.vocab_size
    flags = "--sentencepiece", "llama2", "--separator", "none"
    ours = median([train(text, scratch / "t", *flags, size=size) for _ in range(options.runs)])
    theirs = measure([sys.executable, "-c", TRAIN, text, scratch / "m", size])
    files = scratch / "t" / "tokenizer.model", scratch / "m.model"
    if pieces_of(files[0].read_bytes()) != pieces_of(files[1].read_bytes()):
        sys.exit(f"SentencePiece learned other pieces from {corpus}.")
    return [
        *(corpus.name, f"{text.stat().st_size / 1e6:,.0f}"),
        *(f"{ours.seconds:.1f}", f"{theirs.seconds:.1f}", f"{theirs.seconds / ours.seconds:.1f}"),
        *(f"{ours.megabytes:,.0f}", f"{theirs.megabytes:,.0f}"),
        f"{ours.megabytes / theirs.megabytes:.2f}",
    ]


def encoding(corpus, options, scratch):
    model, output, start = mistral_model(), scratch / "shards", scratch / "start.txt"
    with corpus.open("rb") as file:
        start.write_bytes(file.read(int(options.megabytes * 1e6)).decode(errors="ignore").encode())

    def ours(text):
        shutil.rmtree(output, ignore_errors=True)
        flags = "--layout", "megatron", "--separator", END, "--no-eos"
        return measure([*CLI, "tokenize", model, text, "-o", output, *flags])

    theirs = measure([sys.executable, "-c", ENCODE, model, start, scratch / "ids"])
    ours(start)
    ids = np.concatenate([np.fromfile(file, "<u2") for file in sorted(output.glob("*.bin"))])
    if not np.array_equal(ids, np.fromfile(scratch / "ids", "<u2")):
        sys.exit(f"SentencePiece gives other ids for {corpus}.")
    size = corpus.stat().st_size / 1e6
    own = size / median([ours(corpus) for _ in range(options.runs)]).seconds
    slow, peer = start.stat().st_size / 1e6 / theirs.seconds, "not installed"
    if importlib.util.find_spec("gigatoken"):
        measure([*CLI, "convert", model, file := scratch / "m.json", "--format", "huggingface"])
        command = [sys.executable, "-c", GIGATOKEN, file, corpus, scratch / "tokens"]
        peer = f"{size / median([measure(command) for _ in range(options.runs)]).seconds:.0f}"
        tokens = json.loads((output / "manifest.json").read_text())["tokens"]
        if more := int((scratch / "tokens").read_text()) - tokens:
            peer += f" ({more:+,} tokens)"
    return [corpus.name, f"{own:.0f}", f"{slow:.1f}", f"{own / slow:.1f}", peer]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpora", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=3, help="of ours; the median counts")
    parser.add_argument("--vocab-size", type=int, default=50_000)
    parser.add_argument("--megabytes", type=float, default=100, help="that SentencePiece encodes")
    parser.add_argument("--only", choices=["training", "encoding"])
    options = parser.parse_args()
    print_machine()
    compile_kernels()
    headers = {
        training: "Corpus|MB|Seconds|SentencePiece's|Times as fast|Peak MB|SentencePiece's|Share",
        encoding: "Corpus|`tokenize`, MB/s|SentencePiece|Times as fast|gigatoken",
    }
    for compare, header in headers.items():
        if options.only in (None, compare.__name__):
            rows = []
            for corpus in options.corpora:
                with tempfile.TemporaryDirectory() as scratch:
                    rows.append(compare(corpus, options, Path(scratch)))
            print_table(header.split("|"), rows)


if __name__ == "__main__":
    main()
