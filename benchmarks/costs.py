"""What each kind of call costs at any size of corpus, from the records of two real runs.

One run is large, with two shards. The other is a tenth of that, with eight, so that its shards are
as small as those of a large cluster. Whatever grows with the corpus is taken to go on growing as
the power of its size that it showed between the two.
"""

import json
import math
from collections import Counter, defaultdict

from ray_bpe.bpe.core.bounds import CoordinatorBounds

ASKED = "Shard.leading_pairs", "Shard.fragments", "Shard.exact_pairs", "Shard.pair_counts"


class Run:
    """A run's `run.json` and trace."""

    def __init__(self, folder):
        record = json.loads((folder / "out/run.json").read_text())
        self.bytes, self.shards, self.rounds = (
            record["bytes"],
            record["shards"],
            record["round_details"],
        )
        self.calls, self.phases = defaultdict(Counter), defaultdict(Counter)
        events = json.loads((folder / "trace.json").read_text())["traceEvents"]
        driver = next(e["pid"] for e in events if e["args"].get("name") == "driver")
        for event in (event for event in events if event["ph"] == "X"):
            totals = self.phases if event["pid"] == driver else self.calls
            totals[event["name"]].update(event["args"], calls=1, seconds=event["dur"] / 1e6)
        self.workers, self.words = record["workers"], self.calls["ShardServer.load"]["rows_made"]
        self.window_symbols = sum(round["window_symbols"] for round in self.rounds)
        self.window_bytes = sum(
            2 * r["window_symbols"] + 16 * r["window_words"] for r in self.rounds
        )

    def per(self, name, cost, unit="calls"):
        return self.calls[name][cost] / max(self.calls[name][unit], 1)


class Costs:
    def __init__(self, small, large):
        self.small, self.large = small, large
        flushes, counts = large.calls["CountWorker.flush"], large.calls["CountWorker.count"]
        self.save_a_row = large.per("CountWorker.flush", "cpu_seconds", "rows_made")
        self.stored_bytes_a_row = large.per("CountWorker.flush", "written_bytes", "rows_made")
        self.sum_a_row = large.per("ShardServer.load", "cpu_seconds", "rows_read")
        saving = self.save_a_row * counts["rows_made"]
        self.count_a_byte = (counts["cpu_seconds"] - saving) / large.bytes
        parts = counts["parts"] + flushes["parts"]
        self.bytes_a_part = large.bytes / (parts - large.workers / 2)  # the last are half full
        self.driver_a_task = large.phases["counting"]["cpu_seconds"] / counts["calls"]
        self.worker_start = large.per("start", "cpu_seconds")
        # The small run's calls to pass on a request, and to sum a short reply.
        self.call = small.per("ShardServer.release_copies", "cpu_seconds")

    def grown(self, of_run, size):
        small, large = of_run(self.small), of_run(self.large)
        if not (small and large):
            return large
        power = math.log(large / small) / math.log(self.large.bytes / self.small.bytes)
        return large * (size / self.large.bytes) ** max(power, 0)

    def words(self, size):
        return self.grown(lambda run: run.words, size)

    def times_asked(self, name, size):
        return self.grown(lambda run: run.calls[name]["calls"] / run.shards, size)

    def shard_seconds(self, name, words):
        """For one call. It has a fixed part, and one that follows the shard's words."""
        (x0, y0), (x1, y1) = (
            (run.words / run.shards, run.per(name, "cpu_seconds"))
            for run in (self.small, self.large)
        )
        slope = max((y1 - y0) / (x1 - x0), 0)
        return max(y0 - slope * x0, 0) + slope * words

    def window_symbols(self, size):
        """Of all rounds together. None passes the coordinator's bound."""
        most = self.grown(lambda run: len(run.rounds), size) * CoordinatorBounds().window_symbols
        return min(self.grown(lambda run: run.window_symbols, size), most)

    def coordinator_seconds(self, size):
        a_symbol = (
            self.large.calls["CoordinatorServer.round"]["cpu_seconds"] / self.large.window_symbols
        )
        return a_symbol * self.window_symbols(size)

    def reply_bytes(self, name, size, share):
        """Of one call, summed over that share of all shards. Only fragments follow the share."""
        if name != "Shard.fragments":
            return self.large.per(name, "reply_bytes")
        small, large = self.small, self.large
        overlap = math.log(small.window_bytes * small.shards / small.calls[name]["reply_bytes"])
        whole = large.window_bytes * self.window_symbols(size) / large.window_symbols
        return whole / self.times_asked(name, size) * share ** (overlap / math.log(small.shards))

    def sum_a_byte(self, name):
        return self.large.per(f"sum of {name}", "cpu_seconds", "peer_bytes")
