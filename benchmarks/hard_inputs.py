"""Runs generated inputs that are hard on memory or time, with one worker thread.

    python benchmarks/hard_inputs.py [CASE...]

Each either finishes or is refused. The peak is that of the whole process.
"""

import base64
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ray_bpe

LIMIT = ["--worker-memory", "100MB"]


def saved(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def prose(size):
    files = sorted(Path(random.__file__).parent.glob("*.py"))
    text = "".join(file.read_text("utf-8") for file in files)
    return (text * (size // len(text) + 1))[:size]


def tiny(folder):
    return [saved(folder / "a.txt", prose(10_000)), "--vocab-size", 500]


def base64_lines(folder):
    path = saved(folder / "a.txt", base64.encodebytes(random.Random(0).randbytes(37_000_000)))
    return [path, "--regex", r"[^\n]+|\n", "--vocab-size", 128_000, "--worker-memory", "520MB"]


def uneven_parquet(folder):
    rows = [f"row {i}" for i in range(900_000)] + [
        f"{i} {t}" for t in [prose(200_000)] for i in range(2000)
    ]
    pq.write_table(pa.table({"text": rows}), folder / "a.parquet")
    return [folder / "a.parquet", "--vocab-size", 1000, *LIMIT]


def dictionary_parquet(folder):
    column = pa.DictionaryArray.from_arrays(np.zeros(4000, np.int32), [prose(250_000)])
    pq.write_table(pa.table({"text": column}), folder / "a.parquet")
    return [folder / "a.parquet", "--vocab-size", 1000, *LIMIT]


def one_document(folder):
    path = saved(folder / "a.txt", prose(50_000_000))
    return [path, "--regex", r"\w+|\s+|[^\w\s]+", "--vocab-size", 5000, "--worker-memory", "300MB"]


def one_json_line(folder):
    path = saved(folder / "a.jsonl", json.dumps({"text": prose(240 << 20)}))
    return [path, "--vocab-size", 1000, *LIMIT]


def even_hanzi(folder):
    codes = np.random.default_rng(0).integers(0x4E00, 0x4E00 + 20_000, (200_000, 51), np.uint32)
    codes[:, -1] = ord("\n")
    path = saved(folder / "a.txt", codes.tobytes().decode("utf-32-le"))
    return [path, "--unit", "unicode", "--vocab-size", 256_000]


def one_long_word(folder):
    word = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=30_000))
    return [saved(folder / "a.txt", word), "--tie-break", "largest_content", "--vocab-size", 50_000]


def extension(folder, unmade=0):
    """The base has `unmade` tokens that no merge makes, and that the extension would learn."""
    path = saved(folder / "a.txt", prose(5_000_000))
    ray_bpe.train(path, vocab_size=[1000, 20_000], output=folder / "base", no_checkpoint=True)
    base, larger = (
        json.loads((folder / f"base/{n}/model.json").read_text()) for n in (1000, 20_000)
    )
    base["tokens"] += random.Random(0).sample(larger["tokens"][1000:-1], unmade)
    return [path, "--from", saved(folder / "model.json", json.dumps(base)), "--vocab-size", 20_000]


def extension_with_200_clashes(folder):
    return extension(folder, 200)


CASES = [tiny, base64_lines, uneven_parquet, dictionary_parquet, one_document, one_json_line]
CASES += [even_hanzi, one_long_word, extension, extension_with_200_clashes]


def run(case):
    with tempfile.TemporaryDirectory() as scratch:
        arguments, peak = case(Path(scratch)), Path(scratch, "peak")
        command = ["time", "-f", "%M", "-o", peak, *harness.CLI, "train", *arguments]
        command += ["--workers", 1, "--output", Path(scratch, "out")]
        started = time.perf_counter()
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        seconds, megabytes = time.perf_counter() - started, int(peak.read_text().split()[-1]) / 977
        if result.returncode:
            outcome = result.stderr.splitlines()[-1].replace(f"{scratch}/", "")
        else:
            outcome = f"{harness.run_record(Path(scratch, 'out'))['rounds']} rounds"
    limit = arguments[-1] if "--worker-memory" in arguments else ""
    return [case.__name__, limit, f"{seconds:.1f}", f"{megabytes:,.0f}", outcome]


if __name__ == "__main__":
    harness.print_machine()
    harness.compile_kernels()
    chosen = [case for case in CASES if case.__name__ in sys.argv or len(sys.argv) == 1]
    harness.print_table(["Case", "Limit", "Seconds", "Peak MB", "Outcome"], map(run, chosen))
