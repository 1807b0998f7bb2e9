"""Time ray_bpe beside other trainers, as whole processes, in turn, on the same corpora.

    python benchmarks/compare.py text.txt code.txt --ray

Ours runs warm, and with an empty cache of kernels.

A corpus is one UTF-8 file with <|endoftext|> between documents. It installs nothing: the peers and
GNU time must be there. It fails if our merges differ from those of a peer that should equal them.
"""

import argparse
import contextlib
import os
import pickle
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import chart
import harness
import peers

import ray_bpe
from ray_bpe.formats.vocabulary import unspell

THREADS, COLD = "ray_bpe, threads", "ray_bpe, threads, first run"
RAY, COLD_RAY = "ray_bpe, running Ray", "ray_bpe, running Ray, first run"


def learned(output):
    return list(ray_bpe.load(output).vocab)[256:-1]


def time_ours(name, corpus, size, scratch):
    """A first run has an empty cache of kernels. An idle Ray takes CPU, so each run has its own."""
    with contextlib.ExitStack() as stack:
        if name in (COLD, COLD_RAY):
            empty = tempfile.mkdtemp(dir=scratch)
            stack.enter_context(mock.patch.dict(os.environ, RAY_BPE_CACHE=empty))
        on_ray = name in (RAY, COLD_RAY)
        flags = ["--address", stack.enter_context(harness.ray_address(2))] if on_ray else []
        return harness.train(corpus, scratch / "raw", *flags, size=size)


def compare(corpus, arguments, scratch):
    """Returns the timed runs by trainer, and a line about each check."""
    size, runs, results = arguments.vocab_size, defaultdict(list), []
    time_ours(THREADS, corpus, size, scratch)  # it brings the corpus into memory
    for repeat in range(arguments.repeats):
        for peer in arguments.peers + (arguments.once if repeat == 0 else []):
            command = [sys.executable, peers.__file__, peer, corpus, size, scratch / peer]
            if None not in runs[peer]:
                harness.into_page_cache([corpus])
                runs[peer].append(harness.measure(command, arguments.timeout))
        for name in [*[COLD_RAY, RAY] * arguments.ray, COLD, THREADS]:
            runs[name].append(time_ours(name, corpus, size, scratch))
            results.append(harness.tokenizer_files(scratch / "raw"))
    checks = [("all our runs", all(files == results[0] for files in results))]
    harness.train(corpus, scratch / "byte_level", "--initial-alphabet", "byte_level", size=size)
    for peer, alphabet in peers.ALPHABETS.items():
        if peer in runs and None not in runs[peer]:
            theirs = pickle.loads((scratch / peer).read_bytes())
            theirs = [unspell(token) if isinstance(token, str) else token for token in theirs]
            checks.append((f"ours and {peer}", learned(scratch / alphabet) == theirs))
    return runs, dict(sorted(checks, reverse=True))


def report(corpus, runs, timeout, facts):
    ours, rows = harness.median(runs[THREADS]).seconds, []
    for name, measured in sorted(runs.items(), key=lambda item: "ray_bpe" not in item[0]):
        if None in measured:
            rows.append([name, f"over {timeout}", "", f"over {timeout / ours:.1f}", ""])
            continue
        seconds, megabytes = harness.median(measured)
        each = ", ".join(f"{run.seconds:.2f}" for run in measured)
        memory = "" if name in (RAY, COLD_RAY, COLD) else f"{megabytes:,.0f}"
        rows.append([name, f"{seconds:.2f}", each, f"{seconds / ours:.2f}", memory])
    title = f"{corpus.name}, {corpus.stat().st_size / 1e6:,.0f} MB"
    harness.print_table([title, "Median s", "Runs", "× ours", "Peak MB"], rows)
    print(f"\nOur last run: {facts['rounds']} rounds; seconds by phase: {facts['seconds']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=lambda path: Path(path).resolve())
    parser.add_argument("--peers", nargs="*", choices=peers.PEERS, default=["gigabpe", "gigatoken"])
    parser.add_argument("--once", nargs="*", choices=peers.PEERS, default=[], help="slow peers")
    parser.add_argument("--ray", action="store_true", help="also on a running Ray, 2 workers")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--vocab-size", type=int, default=50_000)
    parser.add_argument("--timeout", type=int, default=900, help="seconds for a peer")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    harness.print_machine()
    harness.compile_kernels()
    verified, bars = True, {}
    for corpus in arguments.corpora:
        with tempfile.TemporaryDirectory() as folder:
            runs, checks = compare(corpus, arguments, Path(folder))
            report(corpus, runs, arguments.timeout, harness.run_record(Path(folder, "raw")))
        title = f"{corpus.name}, {corpus.stat().st_size / 1e6:,.0f} MB: whole process"
        bars[title] = {name: harness.median(r).seconds for name, r in runs.items() if None not in r}
        for who, same in checks.items():
            print(f"Merges of {who}: {'equal' if same else 'DIFFERENT'}", flush=True)
        verified &= all(checks.values()) and any(who.startswith("ours") for who in checks)
    if arguments.chart:
        arguments.chart.write_text(chart.render(bars))
    if not verified:
        sys.exit("Our merges were not shown to equal a peer's on every corpus.")


if __name__ == "__main__":
    main()
