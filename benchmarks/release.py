"""This benchmark times the checkout beside a release, in turn, and checks that their files agree.

python benchmarks/release.py text.txt code.txt [--commit facc091] [--ray]
"""

import argparse
import contextlib
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import harness


def run(corpus, code, scratch, on_ray):
    with harness.using(code), contextlib.ExitStack() as stack:
        flags = ["--address", stack.enter_context(harness.ray_address(2))] if on_ray else []
        return harness.train(corpus, scratch / "out", *flags), harness.tokenizer_files(
            scratch / "out"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=lambda path: Path(path).resolve())
    parser.add_argument("--commit", default=harness.RELEASE, help="by default, release 0.1.0")
    parser.add_argument("--ray", action="store_true", help="on a running Ray, with 2 workers")
    parser.add_argument("--repeats", type=int, default=5)
    arguments, rows = parser.parse_args(), []
    harness.print_machine()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        then = harness.unpack_release(arguments.commit, scratch / "release")
        codes = {"now": harness.ROOT, "then": then}
        harness.compile_kernels()
        run(arguments.corpora[0], then, scratch, on_ray=False)  # so that it compiles too
        for corpus in arguments.corpora:
            runs, results = defaultdict(list), []
            for name in [*codes] * arguments.repeats:
                measured, files = run(corpus, codes[name], scratch, arguments.ray)
                runs[name].append(measured)
                results.append(files)
            if any(files != results[0] for files in results):
                sys.exit(f"The files for {corpus.name} differ.")
            now, then = (harness.median(runs[name]) for name in codes)
            each = ["/".join(f"{run.seconds:.1f}" for run in runs[name]) for name in codes]
            figures = [
                f"{now.seconds / then.seconds:.2f}",
                f"{now.megabytes:.0f}",
                f"{then.megabytes:.0f}",
            ]
            rows.append([corpus.name, *each, *figures])
    header = ["Same files", "Seconds now", "Then", "Now ÷ then", "Driver MB now", "Then"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
