"""How close `--dry-run` comes: each figure is the estimate ÷ what a real run then took.

python benchmarks/estimates.py text.txt code.txt generated://20000000000.txt
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import generated
import harness

COLUMNS = ["text_bytes", "distinct_pretokens", "tokens", "memory_bytes", "scratch_bytes"]
COLUMNS += ["stored_bytes", "requests", "seconds"]


def run(corpus, *arguments):
    """Return what the process took, and what it printed."""
    program = [sys.executable, generated.__file__] if "://" in corpus else harness.CLI
    with tempfile.NamedTemporaryFile("r") as printed:
        redirected = ["sh", "-c", '"$@" > "$0"', printed.name]
        return harness.measure([*redirected, *program, *arguments, "--json"]), json.load(printed)


def real_costs(corpus, arguments, output):
    whole, result = run(corpus, *arguments)
    phases, folders = result["phases"].values(), output.parent.glob(f"{output.name}*")
    costs = {
        "memory_bytes": whole.megabytes * 1e6,
        "scratch_bytes": sum(phase["spilled_bytes"] for phase in phases),
        "stored_bytes": sum(f.stat().st_size for at in folders for f in at.rglob("*")),
        "requests": sum(phase["requests"] for phase in phases),
        "seconds": whole.seconds,
    }
    if result["command"] == "tokenize":
        text = sum(source["text"]["bytes"] for source in result["sources"].values())
        return costs | {"text_bytes": text, "tokens": result["tokens"]}
    record = harness.run_record(output)
    distinct = record["calls"]["ShardServer.load"]["rows_made"]
    return costs | {"text_bytes": record["bytes"], "distinct_pretokens": distinct}


def ratio(estimate, real):
    if real is None:
        return ""
    return f"{estimate / real:.2f}" if real else f"{estimate:,} and 0"


def rows(corpus, commands):
    with tempfile.TemporaryDirectory() as folder:
        tokenizer, shards = Path(folder, "tokenizer"), Path(folder, "shards")
        jobs = {
            "train": ([corpus, "--vocab-size", 50_000], tokenizer),
            "tokenize": ([tokenizer, corpus, "--layout", "megatron"], shards),
        }
        for command in commands:
            arguments, output = jobs[command]
            arguments = [command, *arguments, "-o", output]
            dry, printed = run(corpus, *arguments, "--dry-run")
            real = real_costs(corpus, arguments, output)
            ratios = (ratio(printed["estimate"][key], real.get(key)) for key in COLUMNS)
            yield [f"{command} {Path(corpus).name}", f"{dry.seconds:.1f}", *ratios]
            shutil.rmtree(shards, ignore_errors=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--train-only", action="store_true")
    given = parser.parse_args()
    harness.print_machine()
    harness.compile_kernels()
    commands = ["train"] if given.train_only else ["train", "tokenize"]
    table = (row for corpus in given.corpora for row in rows(corpus, commands))
    harness.print_table(["", "Dry run, s", *COLUMNS], table)
