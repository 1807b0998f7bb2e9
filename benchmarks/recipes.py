"""Times whole training runs under each recipe, as multiples of a run under `gpt2`.

    python benchmarks/recipes.py text.txt code.txt

A corpus is one UTF-8 file with <|endoftext|> between documents. The recipes run in turn, so that a
change in the machine's pace touches them all.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import harness

from ray_bpe.pretokenize.patterns import PRESETS

# No preset resembles these, and the scanner was tuned on none of them.
_IDENTIFIERS = (
    r" ?\p{Lu}?\p{Ll}+| ?\p{Lu}+(?!\p{Ll})|\p{L}+|(?i:0x[\da-f]+)|\d{1,4}|\s+|[^\w\s]+|_+"
)
_DIGITS_FROM_THE_RIGHT = r"\d{1,3}(?=(?:\d{3})*\b)"
RECIPES = {
    **{name: ["--pattern", name] for name in PRESETS},
    "regex": ["--regex", _IDENTIFIERS],
    "sequence": ["--step", _DIGITS_FROM_THE_RIGHT, "--step", r"\p{Han}+", "--step", "llama3"],
    "repeat": ["--step", r"(?<g>[^\s\p{N}])\k<g>{7}", "--step", "llama3"],
    "nfc": ["--pattern", "gpt2", "--normalize", "nfc"],
}


def time_recipes(corpus, names, repeats, output):
    """Return the median seconds of each recipe."""
    seconds = {name: [] for name in names}
    harness.train(corpus, output)  # this brings the corpus into the page cache
    for _ in range(repeats):
        for name in names:
            seconds[name].append(harness.train(corpus, output, *RECIPES[name]).seconds)
    return {name: statistics.median(runs) for name, runs in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    names = list(dict.fromkeys(["gpt2", *arguments.recipes]))
    harness.print_machine()
    harness.compile_kernels()
    with tempfile.TemporaryDirectory() as scratch:
        output, small = Path(scratch, "out"), Path(scratch, "small.txt")
        small.write_text("Cafe\u0301 12", "utf-8")
        for name in names:  # so that no timed run builds a table
            harness.train(small, output, *RECIPES[name], size=260)
        columns = [
            time_recipes(each, names, arguments.repeats, output) for each in arguments.corpora
        ]
    rows = [
        [name, *(f"{times[name] / times['gpt2']:.2f} ({times[name]:.1f} s)" for times in columns)]
        for name in names
    ]
    harness.print_table(["Recipe", *(corpus.name for corpus in arguments.corpora)], rows)


if __name__ == "__main__":
    main()
