"""Time `BpeTrainer` against ffbpe's on one inventory, in both units.

    python benchmarks/library.py CORPUS.txt [--megabytes 20] [--vocab-size 50000]

Each time covers `add_words` of the same dict, and `train`. It fails if the files differ.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ffbpe

import ray_bpe

SPECIALS = ["<|endoftext|>"]
BLOCK_CHARACTERS = 1 << 20


def blocks(corpus: Path, megabytes: float) -> Iterator[str]:
    """Whole lines, so that no special token is cut."""
    size = 0
    with corpus.open(encoding="utf-8", newline="") as file:
        while size < megabytes * 1e6 and (block := "".join(file.readlines(BLOCK_CHARACTERS))):
            size += len(block.encode())
            yield block


def train(library: Any, words: dict[str, int], unit: str, size: int) -> tuple[float, list[bytes]]:
    """The seconds taken, and the vocabulary and merges files."""
    started = time.perf_counter()
    trainer = library.BpeTrainer(SPECIALS, unit=unit)
    trainer.add_words(words)
    trainer.train(size)
    seconds = time.perf_counter() - started
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, "vocab"), Path(folder, "merges")]
        trainer.save_files(*files)
        return seconds, [file.read_bytes() for file in files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a UTF-8 text file")
    parser.add_argument("--megabytes", type=float, default=float("inf"), help="read only so much")
    parser.add_argument("--vocab-size", type=int, default=50_000)
    options = parser.parse_args()

    counter = ray_bpe.PreTokenizer(SPECIALS).word_counter()
    counter.add_source(blocks(options.corpus, options.megabytes), max_records=1)
    words = counter.words()
    counter.clear()
    print(f"{len(words):,} distinct words, {options.vocab_size:,} tokens, {os.cpu_count()} CPUs")
    print("| Unit | ray_bpe | ffbpe | Ratio |\n|---|---|---|---|")
    for unit in ("byte", "unicode"):
        train(ray_bpe, {"warm up the kernels é": 1, "ab": 2}, unit, 300)
        ours, our_files = train(ray_bpe, words, unit, options.vocab_size)
        theirs, their_files = train(ffbpe, words, unit, options.vocab_size)
        if our_files != their_files:
            sys.exit(f"The vocabularies or the merges differ in the {unit} unit.")
        print(f"| {unit} | {ours:.2f} s | {theirs:.2f} s | {theirs / ours:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
