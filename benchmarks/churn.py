"""How much longer `train` takes if one of three nodes is unplugged and replaced every 20 s.

python benchmarks/churn.py [--gigabytes 2] [--copies 15] [-- FLAG OF TRAIN ...]

The corpus is copies of generated text, whose vocabulary grows much faster than that of real text.
By default it has 30 GB and 8 million distinct pretokens.

The head, the nodes and S3 are hosts on this machine (tests/network), so it needs root, and memory
for the corpus. They share its cores: a node that is gone leaves its share to the others, and one
that starts takes from them.
"""

import argparse
import json
import sys
import time

import generated
import harness

from network import namespaces
from network.hosts import private_network

NODES = 3
CALM_SECONDS = 120
FILE_BYTES = 64 << 20


def store_corpus(network, gigabytes, copies):
    files = max(1, round(gigabytes * 1e9 / FILE_BYTES))
    with generated.GeneratedFileSystem().open(f"{files * FILE_BYTES}.txt") as text:
        for number in range(files):
            keys = [f"corpus/{copy}/{number:04}.txt" for copy in range(copies)]
            network.s3.put_copies(keys, text.read(FILE_BYTES))


def timed_run(network, name, flags, period, limit):
    """Return its seconds, its row of the table and its files. The oldest node leaves each time."""
    network.start_cluster(NODES)
    command = ["train", "s3://test/corpus", "--vocab-size", 200_000, "-o", f"s3://test/{name}"]
    program, replaced = network.ray_bpe(*command, *flags).program, 0
    while program.is_running:
        time.sleep(0.05)
        if program.seconds > limit:
            sys.exit(f"The {name} run has not ended in {limit:.0f} s.")
        if period and program.seconds > (replaced + 1) * period:
            network.unplug(network.nodes[0])
            network.add_node()
            replaced += 1
    seconds = program.seconds
    if program.wait(10):
        sys.exit(f"The {name} run failed.")
    files = network.s3.get(f"{name}/")
    phases = json.loads(files.pop("run.json"))["seconds"]
    times = (f"{each:.0f}" for each in (seconds, phases["counting"], phases["merging"]))
    return seconds, [name, *times, replaced], files


def main(arguments):
    with private_network() as network:
        store_corpus(network, arguments.gigabytes, arguments.copies)
        calm, calm_row, expected = timed_run(network, "calm", arguments.flags, None, float("inf"))
        limit = arguments.give_up_at * calm
        seconds, row, files = timed_run(network, "churn", arguments.flags, arguments.period, limit)
    header = ["Run", "Whole s", "Count s", "Merge s", "Nodes replaced"]
    harness.print_table(header, [calm_row, row])
    if files != expected:
        sys.exit("The two runs wrote different files.")
    print(f"\nThe files are the same, and churn takes {seconds / calm:.2f} times as long.")
    if calm < CALM_SECONDS:
        print(f"The calm run should take at least {CALM_SECONDS} s: raise --copies.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flags", nargs="*", help="for both runs")
    parser.add_argument("--gigabytes", type=float, default=2, help="of generated text")
    parser.add_argument("--copies", type=int, default=15)
    parser.add_argument("--period", type=float, default=20, help="seconds between replacements")
    parser.add_argument("--give-up-at", type=float, default=3, help="times the calm run")
    parsed = parser.parse_args()
    if reason := namespaces.missing():
        sys.exit(reason)
    harness.print_machine()
    harness.compile_kernels()
    main(parsed)
