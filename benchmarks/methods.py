"""What superwords and parity cost, and what they do for held-out text.

    python benchmarks/methods.py superwords-speed text.txt
    python benchmarks/methods.py superwords-effect text.txt
    python benchmarks/methods.py superwords-memory FOLDER [--gigabytes 10]
    python benchmarks/methods.py parity-speed text.txt code.txt cjk.txt [--megabytes 30]
    python benchmarks/methods.py parity-effect /usr/share/doc/debian-handbook/html

A corpus is one UTF-8 file with <|endoftext|> between documents, in random order. FOLDER receives
generated text, and needs free space of five times its size.
"""

import argparse
import html
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import harness

END = "<|endoftext|>"
SUPERWORDS = "--superwords-after", 40_000
PARITY_MERGES = 32_000
LANGUAGES = "en-US", "de-DE", "es-ES", "ru-RU", "ar-MA", "fa-IR", "ja-JP", "zh-CN"
_HUGGING_FACE = """
import sys
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
output, merges, end, *paths = sys.argv[1:]
tokenizer, split = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.pre_tokenizer = split
alphabet = split.alphabet()
trainer = trainers.ParityBpeTrainer(int(merges), show_progress=False, initial_alphabet=alphabet)
texts = [open(path, "rb").read().decode().split(end) for path in paths]
trainer.train_from_iterator(tokenizer, texts, ratio=[1.0] * len(texts))
tokenizer.save(output)
"""


def superwords_speed(args, scratch):
    runs = {"ordinary": [], "superwords after 40,000": []}
    for _ in range(args.repeats):
        for found, flags in zip(runs.values(), ((), SUPERWORDS), strict=True):
            found.append(harness.train(args.paths[0], scratch / "out", *flags))
    _print_costs({name: harness.median(found) for name, found in runs.items()})


def superwords_effect(args, scratch):
    documents = args.paths[0].read_bytes().decode().split(END)
    held_out = _written(scratch / "held-out.txt", documents[::20])
    del documents[::20]
    corpus = _written(scratch / "corpus.txt", documents)
    runs = {"ordinary": (), "after 40,000": SUPERWORDS, "after 25,000": (SUPERWORDS[0], 25_000)}
    for name, flags in runs.items():
        harness.train(corpus, scratch / name, *flags, "--no-checkpoint")
    found = _evaluated([scratch / name for name in runs], [held_out])
    ratios = [f"{tokenizer['total']['bytes_per_token']:.3f}" for tokenizer in found]
    harness.print_table(["50,000 tokens", "Bytes a token"], zip(runs, ratios, strict=True))


def superwords_memory(args, _):
    import sentences

    folder = args.paths[0]
    sentences.write(folder / "text", args.gigabytes * 1e9, files=40)
    flags = *SUPERWORDS, "--scratch", folder / "scratch"
    _print_costs({"superwords": harness.train(folder / "text", folder / "out", *flags)})


def parity_speed(args, scratch):
    paths = []
    for corpus in args.paths:
        with corpus.open("rb") as file:
            prefix = file.read(int(args.megabytes * 1e6)).rpartition(END.encode())[0]
        paths.append(_written(scratch / corpus.name, [prefix.decode()]))
    sources = [{"name": path.stem, "paths": str(path), "parity_ratio": 1} for path in paths]
    settings = {"sources": sources, "parity": True, "initial_alphabet": "byte_level"}
    _train(scratch / "warm-up", settings, 300)
    ours = _train(scratch / "ours", settings, 257 + PARITY_MERGES)
    theirs = harness.measure(
        [sys.executable, "-c", _HUGGING_FACE, scratch / "theirs.json", PARITY_MERGES, END, *paths]
    )
    files = scratch / "ours/tokenizer.json", scratch / "theirs.json"
    first, second = (json.loads(file.read_bytes())["model"]["merges"] for file in files)
    if [m.split(" ") if isinstance(m, str) else m for m in first] != second:
        sys.exit("The merges differ from those of ParityBpeTrainer.")
    print(f"All {len(second):,} merges are equal.")
    _print_costs({"ray_bpe": ours, "ParityBpeTrainer": theirs})


def parity_effect(args, scratch):
    """English has ten times the weight of each other language, as it might in a real corpus."""
    by_language = {language: _paragraphs(args.paths[0] / language) for language in LANGUAGES}
    aligned = list(zip(*by_language.values(), strict=True))
    translated = [row for row in aligned if len(set(row)) == len(row)]
    held_out, parallel = translated[0::4], translated[1::4]
    apart = {*held_out, *parallel}
    sources, tests = [], []
    for i, name in enumerate(LANGUAGES):
        own = [row[i] for row in aligned if row not in apart and (i == 0 or row[i] != row[0])]
        path = _written(scratch / f"{name}.corpus.txt", own)
        sources.append({"name": name, "paths": str(path), "weight": 1 if i else 10})
        tests.append(_written(scratch / f"{name}.txt", [row[i] for row in held_out]))
        _written(scratch / f"{name}.parallel.txt", [row[i] for row in parallel])
    languages = [s | {"parity_text": str(scratch / f"{s['name']}.parallel.txt")} for s in sources]
    parity = {"sources": languages, "parity": True}
    runs = {
        "ordinary": {"sources": sources},
        "ordinary, equal weights": {"sources": [source | {"weight": 1} for source in sources]},
        "parity": parity,
        "parity, window": parity | {"parity_window": True},
        "parity after 8,000": parity | {"parity_after": 8000},
    }
    rows = []
    for name, settings in runs.items():
        _train(scratch / name, settings, 16_000)
        (found,) = _evaluated([scratch / name], tests, "--parallel")
        worst, gini = max(found["parity"]["relative_tokens"].values()), found["parity"]["gini"]
        rows.append([name, f"{gini:.3f}", f"{worst:.2f}", f"{found['total']['tokens']:,}"])
    print(f"{len(held_out)} paragraphs are held out, and {len(parallel)} are the parallel text.")
    harness.print_table(["16,000 tokens", "Gini", "Dearest ÷ cheapest", "Tokens in all"], rows)


def _paragraphs(folder):
    """Every translation has the same paragraphs. One that is not translated stays in English."""
    pages = (path.read_text("utf-8") for path in sorted(folder.glob("*.html")))
    found = (p for page in pages for p in re.findall(r'(?s)<div class="para">(.*?)</div>', page))
    return [" ".join(html.unescape(re.sub("<[^>]*>", "", p)).split()) for p in found]


def _written(path, documents):
    path.write_bytes(END.join(documents).encode())
    return path


def _train(output, settings, size):
    (config := Path(f"{output}.yaml")).write_text(json.dumps(settings))
    return harness.train(f"--config={config}", output, size=size)


def _evaluated(tokenizers, inputs, *flags):
    inputs = [f"--input={path}" for path in inputs]
    command = [*harness.CLI, "eval", *tokenizers, *inputs, "--json", *flags]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["tokenizers"]


def _print_costs(runs):
    first = next(iter(runs.values())).seconds
    rows = [
        [name, f"{run.seconds:.1f}", f"{run.seconds / first:.1f}", f"{run.megabytes:,.0f}"]
        for name, run in runs.items()
    ]
    harness.print_table(["Run", "Seconds", "÷ the first", "Peak MB"], rows)


def main():
    parts = superwords_speed, superwords_effect, superwords_memory, parity_speed, parity_effect
    by_name = {part.__name__.replace("_", "-"): part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=by_name)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--megabytes", type=float, default=30, help="of each source")
    parser.add_argument("--gigabytes", type=float, default=10)
    args = parser.parse_args()
    harness.print_machine()
    harness.compile_kernels()
    with tempfile.TemporaryDirectory() as scratch:
        by_name[args.part](args, Path(scratch))


if __name__ == "__main__":
    main()
