"""Times the checkout beside a release, in turn, and checks that their merges, ids and shards agree.

python benchmarks/release.py text.txt code.txt [--commit 34f13bd] [--ray] [--first-run]

The release's own dependencies must be installed. 34f13bd needs tenacity too.
"""

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import harness

# The others have gained keys since.
COMPARED = ["tokenizer.json", "vocab.json", "merges.txt", "tokenizer.tiktoken"]


def train(corpus, scratch, flags):
    measured = harness.train(corpus, scratch / "out", *flags)
    merges = json.loads((scratch / "out/model.json").read_text())["merges"]
    return measured, [merges, *((scratch / "out" / name).read_bytes() for name in COMPARED)]


def tokenize(corpus, scratch, flags):
    shutil.rmtree(shards := scratch / "shards", ignore_errors=True)
    command = ["tokenize", scratch / "out", corpus, "--layout", "megatron", "-o", shards]
    measured = harness.measure([*harness.CLI, *command, *flags])
    return measured, json.loads((shards / "manifest.json").read_text())["shards"]  # with checksums


def run(job, corpus, code, scratch, arguments):
    with harness.using(code), contextlib.ExitStack() as stack:
        if arguments.first_run:
            empty = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(mock.patch.dict(os.environ, RAY_BPE_CACHE=empty))
        flags = ["--address", stack.enter_context(harness.ray_address(2))] if arguments.ray else []
        return job(corpus, scratch, flags)


def compare(job, corpus, codes, scratch, arguments):
    runs, results = defaultdict(list), []
    for name in [*codes] * arguments.repeats:
        measured, result = run(job, corpus, codes[name], scratch, arguments)
        runs[name].append(measured)
        results.append(result)
    if any(result != results[0] for result in results):
        sys.exit(f"The results of {job.__name__} on {corpus.name} differ.")
    now, then = (harness.median(runs[name]) for name in codes)
    each = ["/".join(f"{run.seconds:.1f}" for run in runs[name]) for name in codes]
    figures = f"{now.seconds / then.seconds:.2f}", f"{now.megabytes:.0f}", f"{then.megabytes:.0f}"
    return [f"{job.__name__} {corpus.name}", *each, *figures]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=lambda path: Path(path).resolve())
    parser.add_argument("--commit", default=harness.RELEASE, help="by default, the latest release")
    parser.add_argument("--ray", action="store_true", help="on a running Ray, with 2 workers")
    parser.add_argument("--first-run", action="store_true", help="with no compiled kernels")
    parser.add_argument("--repeats", type=int, default=5)
    arguments, jobs = parser.parse_args(), (train, tokenize)
    harness.print_machine()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        then = harness.unpack_release(arguments.commit, scratch / "release")
        codes = {"now": harness.ROOT, "then": then}
        harness.compile_kernels()
        with harness.using(then):  # so that it compiles too
            for job in jobs:
                job(arguments.corpora[0], scratch, [])
        rows = [
            compare(job, corpus, codes, scratch, arguments)
            for corpus in arguments.corpora
            for job in jobs
        ]
    header = ["Same results", "Seconds now", "Then", "Now ÷ then", "Driver MB now", "Then"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
