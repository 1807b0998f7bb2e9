"""Time a first run beside a warm one, and beside one in an image.

python benchmarks/first_run.py text.txt [--repeats 3] [--ray]

For the run in an image, `ray-bpe warm` fills a cache as on a generic CPU. The run reads it from a
read-only folder, with a copy of the package under another path, and cannot import Numba.
"""

import argparse
import compileall
import contextlib
import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import harness

from no_compiler import AS_A_USER, without_numba


def seconds_of(corpus, scratch, on_ray, settings, program=harness.CLI):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {k: str(v) for k, v in settings.items()}))
        stack.enter_context(contextlib.chdir(scratch))
        flags = ["--address", stack.enter_context(harness.ray_address(2))] if on_ray else []
        return harness.train(corpus, scratch / "out", *flags, program=program).seconds


def copy_package(scratch):
    """Return a folder with a copy of the package, and its bytecode as pip leaves it."""
    shutil.copytree(harness.ROOT / "ray_bpe", scratch / "package/ray_bpe")
    compileall.compile_dir(scratch / "package", quiet=1)
    return scratch / "package"


def build_image(scratch, package):
    """Return the variables of a run in the image."""
    cache = {"RAY_BPE_CACHE": str(scratch / "image")}
    built = harness.measure(
        [*harness.CLI, "warm"], env=os.environ | cache | {"NUMBA_CPU_NAME": "generic"}
    )
    (scratch / "image").chmod(0o555)
    size = sum(file.stat().st_size for file in (scratch / "image").iterdir())
    print(f"ray-bpe warm took {built.seconds:.0f} s and wrote {size / 1e6:.1f} MB.")
    return cache | without_numba(scratch, package)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=lambda path: Path(path).resolve())
    parser.add_argument("--ray", action="store_true", help="on a running Ray, with 2 workers")
    parser.add_argument("--repeats", type=int, default=3)
    arguments, runs = parser.parse_args(), defaultdict(list)
    harness.print_machine()
    os.environ.pop("RAY_BPE_CACHE", None)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        package = copy_package(scratch)
        image, job = build_image(scratch, package), (arguments.corpus, scratch, arguments.ray)
        for _ in range(arguments.repeats):
            settings = {"PYTHONPATH": package, "XDG_CACHE_HOME": tempfile.mkdtemp(dir=scratch)}
            for state in ("cold", "warm"):
                runs[state].append(seconds_of(*job, settings))
            runs["image"].append(seconds_of(*job, image, [*AS_A_USER, *harness.CLI]))
    report(**{state: statistics.median(seconds) for state, seconds in runs.items()})


def report(cold, warm, image):
    row = ["Median seconds", *(f"{seconds:.2f}" for seconds in (cold, warm, cold - warm, image))]
    harness.print_table(["", "Empty cache", "Warm", "Extra", "In an image"], [row])
    print(f"\nA first run in an image takes {image / warm:.2f} times as long as a warm run.")


if __name__ == "__main__":
    main()
