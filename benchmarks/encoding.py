"""Time `Tokenizer.encode` and `decode` against tiktoken and gigatoken.

    python benchmarks/encoding.py text.txt code.txt [--only PART...] [--repeats 5]

The text is a corpus's first 20 MB. The tokenizer has 50,000 tokens, and is trained with default
settings on five times as many documents after those. Each measurement has a new encoder, which has
seen none of the text. All three programs return lists, and the run fails if their ids differ. Each
figure is a median of measurements that were taken in turn.
"""

import argparse
import gc
import itertools
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import gigatoken
import harness
import peers
import tiktoken

import ray_bpe

TEXT_BYTES = 20e6
SENTENCES = 20_000
FOX = "The quick brown fox jumps over the lazy dog."


class Case(NamedTuple):
    name: str
    folder: Path  # of the tokenizer
    documents: list[str]

    @property
    def megabytes(self):
        return sum(len(document.encode()) for document in self.documents) / 1e6

    def ours(self):
        return ray_bpe.load(self.folder)

    def tiktoken(self):
        model = self.ours()
        ranks = {token: i for token, i in model.vocab.items() if token != peers.END.encode()}
        options = {"pat_str": model.pattern, "mergeable_ranks": ranks, "special_tokens": {}}
        return tiktoken.Encoding("ours", **options)

    def gigatoken(self):
        tokenizer = gigatoken.Tokenizer(str(self.folder / "tokenizer.json"))
        return lambda text: tokenizer.encode(text).tolist()


def take(documents, size):
    taken = []
    while size > 0 and (document := next(documents, None)) is not None:
        taken.append(document)
        size -= len(document.encode())
    return taken


def case_of(corpus, scratch):
    stream = peers.documents(corpus)
    documents = take(stream, TEXT_BYTES)
    rest = list(itertools.islice(stream, 5 * len(documents)))
    (scratch / "rest.txt").write_text(peers.END.join(rest))
    harness.train(scratch / "rest.txt", scratch / "model")
    case = Case(corpus.name, scratch / "model", documents)
    expected = list(map(case.tiktoken().encode_ordinary, documents))
    for encode in case.ours().encode, case.gigatoken():
        if list(map(encode, documents)) != expected:
            sys.exit(f"The encoders disagree on {corpus}.")
    if case.ours().encode_batch(documents, threads=2) != expected:
        sys.exit(f"encode_batch disagrees with tiktoken on {corpus}.")
    return case


def seconds_for_each(function, arguments, warm_up):
    function(warm_up)
    gc.collect()
    started = time.perf_counter()
    for argument in arguments:
        function(argument)
    return time.perf_counter() - started


def medians(measurements, repeats):
    results = [[measure() for measure in measurements] for _ in range(repeats)]
    return list(map(statistics.median, zip(*results, strict=True)))


def short(case, repeats):
    """The sentences are distinct stretches of 30 to 80 characters, between stops or line ends."""
    stretches = (s for d in case.documents for s in re.split(r"(?<=[.!?])\s+|\n", d))
    varied = list(dict.fromkeys(s for s in stretches if 30 <= len(s) <= 80))[:SENTENCES]
    rows = []
    for kind, texts in ("all different", varied), ("one repeated", [FOX] * SENTENCES):
        ids = case.ours().encode_batch(texts)
        measurements = [
            lambda t=texts: seconds_for_each(case.ours().encode, t, "warm up"),
            lambda t=texts: seconds_for_each(case.tiktoken().encode_ordinary, t, "warm up"),
            lambda i=ids: seconds_for_each(case.ours().decode, i, [1, 2]),
            lambda i=ids: seconds_for_each(case.tiktoken().decode, i, [1, 2]),
        ]
        times = [seconds * 1e6 / len(texts) for seconds in medians(measurements, repeats)]
        for call, (ours, theirs) in ("encode", times[:2]), ("decode", times[2:]):
            rows.append([kind, call, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"])
    header = [f"Sentences of {case.name}", "Call", "µs", "tiktoken's µs", "× tiktoken's time"]
    harness.print_table(header, rows)


def long(case, repeats):
    """A document a call, on one thread."""
    makers = {
        "tiktoken": lambda: case.tiktoken().encode_ordinary,
        "ray_bpe": lambda: case.ours().encode,
        "gigatoken": case.gigatoken,
    }
    measurements = [
        lambda make=make: seconds_for_each(make(), case.documents, "warm up")
        for make in makers.values()
    ]
    times = medians(measurements, repeats)
    rows = [
        [name, f"{case.megabytes / seconds:.1f}", f"{times[0] / seconds:.1f}"]
        for name, seconds in zip(makers, times, strict=True)
    ]
    harness.print_table([f"Documents of {case.name}", "MB/s", "× tiktoken"], rows)


def main():
    parts = {part.__name__: part for part in (short, long)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    harness.print_machine()
    for corpus in arguments.corpora:
        with tempfile.TemporaryDirectory() as scratch:
            case = case_of(corpus, Path(scratch))
            for name in arguments.only:
                parts[name](case, arguments.repeats)


if __name__ == "__main__":
    main()
