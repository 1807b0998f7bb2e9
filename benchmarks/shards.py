"""Time the options of `ray-bpe tokenize` against its plain run, and chats against transformers.

    python benchmarks/shards.py CORPUS.txt [--only PART...] [--runs 3]

Documents in the corpus are separated by <|endoftext|>, and a tokenizer of 50,000 tokens is trained
on it. All times are of whole processes. `large` shuffles generated text with 1 GB a worker, and
needs free disk of twice that text. It fails if the runs that it compares differ in their totals.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import harness
import peers

GENERATED = [sys.executable, Path(__file__).with_name("generated.py")]
CHATML = """{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}
{%- if message.role == 'assistant' %}
{%- generation %}{{ message.content + '<|im_end|>\\n' }}{% endgeneration %}
{%- else %}{{ message.content + '<|im_end|>\\n' }}{% endif %}{% endfor %}"""
# Batches let its tokenizer use all cores. It writes nothing but the totals.
TRANSFORMERS = """
import itertools, json, pathlib, sys
sys.modules["torch"] = None  # whose import would count against it
from transformers import AutoTokenizer
folder, corpus, result = sys.argv[1:]
apply, totals = AutoTokenizer.from_pretrained(folder).apply_chat_template, [0, 0]
with open(corpus, encoding="utf-8") as lines:
    while chats := [json.loads(line)["messages"] for line in itertools.islice(lines, 1000)]:
        masks = apply(chats, return_assistant_tokens_mask=True)["assistant_masks"]
        totals = [totals[0] + sum(map(len, masks)), totals[1] + sum(map(sum, masks))]
pathlib.Path(result).write_text(json.dumps(totals))
"""


def tokenize(scratch, inputs, *flags, layout="megatron", program=harness.CLI):
    """Return the measures, and the totals of the manifest."""
    shutil.rmtree(output := scratch / "shards", ignore_errors=True)
    os.sync()  # so that no run waits for the writes of the one before
    command = [*program, "tokenize", scratch / "tokenizer", inputs, "-o", output, *flags]
    measured = harness.measure([*command, "--layout", layout])
    manifest = json.loads(next(output.glob("*manifest.json")).read_text())
    assistants = sum(shard.get("assistant_tokens", 0) for shard in manifest["shards"])
    return measured, [manifest["tokens"], assistants]


def compare(name, runs, ours, base):
    """They take turns, so that a slow spell of the machine hurts both."""
    turns = [(ours(), base()) for _ in range(runs)]
    if any(a != b for (_, a), (_, b) in turns):
        sys.exit(f"{name}: the totals differ: {turns}")
    a, b = (harness.median(each for each, _ in side) for side in zip(*turns, strict=True))
    seconds = f"{a.seconds:.1f}", f"{b.seconds:.1f}", f"{a.seconds / b.seconds:.3g}"
    return [name, *seconds, f"{a.megabytes:,.0f}", f"{b.megabytes:,.0f}"]


def shuffle(options, run):
    plain = partial(run, options.corpus)
    yield compare("--shuffle ÷ plain", options.runs, partial(plain, "--shuffle"), plain)


def large(options, run):
    corpus = f"generated://{int(options.gigabytes * 1e9)}.txt"
    plain = partial(run, corpus, "--worker-memory", "1GB", program=GENERATED)
    name = f"--shuffle ÷ plain, on {options.gigabytes:g} GB"
    yield compare(name, 1, partial(plain, "--shuffle"), plain)


def write_chats(corpus, file, count):
    """One to three rounds, with questions of 200 characters and answers of 1,000 on average."""
    rng, documents = random.Random(0), itertools.cycle(peers.documents(corpus))
    text = ""
    with file.open("w", encoding="utf-8") as lines:
        for _ in range(count):
            messages = []
            for role, most in [("user", 400), ("assistant", 2000)] * rng.randint(1, 3):
                while len(text) < most:
                    text += next(documents)
                size = rng.randint(1, most)
                content = text[:size].rpartition(" ")[0] or text[:size]
                text = text[len(content) :]
                messages.append({"role": role, "content": content})
            lines.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")


def chats(options, run):
    corpus, result = options.scratch / "chats.jsonl", options.scratch / "totals.json"
    write_chats(options.corpus, corpus, options.chats)

    @cache  # it is slow
    def theirs():
        command = [
            sys.executable,
            "-c",
            TRANSFORMERS,
            options.scratch / "tokenizer",
            corpus,
            result,
        ]
        return harness.measure(command), json.loads(result.read_text())

    for layout in "datatrove", "parquet":
        ours = partial(run, corpus, "--chat-field", "messages", layout=layout)
        name = f"apply_chat_template ÷ {options.chats:,} chats to {layout}"
        yield compare(name, options.runs, theirs, ours)


def main():
    parts = {part.__name__: part for part in (shuffle, chats, large)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--runs", type=int, default=3, help="the median counts")
    parser.add_argument("--gigabytes", type=float, default=20)
    parser.add_argument("--chats", type=int, default=100_000)
    options = parser.parse_args()
    harness.print_machine()
    harness.compile_kernels()
    with tempfile.TemporaryDirectory() as folder:
        options.scratch = scratch = Path(folder)
        (template := scratch / "chat.jinja").write_text(CHATML)
        flags = ["--chat-template", template, "--special", "<|endoftext|>"]
        flags += ["--special", "<|im_start|>", "--special", "<|im_end|>"]
        harness.train(options.corpus, scratch / "tokenizer", *flags)
        rows = (
            row for name in options.only for row in parts[name](options, partial(tokenize, scratch))
        )
        harness.print_table(["A ÷ B", "A, s", "B, s", "Ratio", "A, peak MB", "B, peak MB"], rows)


if __name__ == "__main__":
    main()
