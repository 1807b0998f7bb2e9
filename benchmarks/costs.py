"""What each kind of call costs at any size of corpus, from the records of real runs.

One run is large, with two shards. Another is a tenth of that, with nine, so that its shards are as
small as those of a large cluster. Words and windows are taken to go on growing as the power of the
size that they showed between the two.

On a huge corpus the bound on a window makes rounds narrow. So for each such size, the small run's
counts are merged again, under a bound that is as much smaller as the windows would be larger.
"""

import json
import math
import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

LEADING, FRAGMENTS = "Shard.leading_pairs", "Shard.fragments"
_BYTES_A_MERGE, _BYTES_A_HOT_PAIR = 40, 8  # in a request


class Summing(NamedTuple):
    """The CPU seconds of an actor that passes a call on, and sums the replies."""

    fixed: float
    a_reply: float
    a_byte: float


class Run:
    """A run's `run.json` and trace."""

    def __init__(self, folder):
        record = json.loads((folder / "out/run.json").read_text())
        self.bytes, self.rounds = record["bytes"], record["round_details"]
        self.workers, self.shards = record["workers"], record["shards"]
        self.calls, self.phases = defaultdict(Counter), defaultdict(Counter)
        self.each_call = defaultdict(list)
        events = json.loads((folder / "trace.json").read_text())["traceEvents"]
        driver = next(e["pid"] for e in events if e["args"].get("name") == "driver")
        for event in (event for event in events if event["ph"] == "X"):
            costs = Counter(event["args"], calls=1, seconds=event["dur"] / 1e6)
            (self.phases if event["pid"] == driver else self.calls)[event["name"]].update(costs)
            self.each_call[event["name"]].append(costs)
        self.words = self.calls["ShardServer.load"]["rows_made"]
        self.window_symbols = sum(round["window_symbols"] for round in self.rounds)
        self.window_bytes = sum(
            2 * round["window_symbols"] + 16 * round["window_words"] for round in self.rounds
        )

    def per(self, name, cost, unit="calls"):
        return self.calls[name][cost] / max(self.calls[name][unit], 1)

    def summing(self, name):
        """By least squares. What follows the time alone is polling, and delays nothing."""
        calls, causes = self.each_call[f"sum of {name}"], ("peer_requests", "peer_bytes", "seconds")
        rows = [[1, *(call[cause] for cause in causes)] for call in calls]
        fitted = np.linalg.lstsq(rows, [call["cpu_seconds"] for call in calls], rcond=None)[0]
        return Summing(*fitted[:3].clip(0))

    def report_bytes(self):
        received = sum(round["received_bytes"] for round in self.rounds) - self.window_bytes
        return received * self.shards / self.calls[LEADING]["calls"]

    def request_bytes(self):
        known = np.cumsum([0, *(round["merges"] for round in self.rounds[:-1])])
        hot = statistics.mean(round["hot_pairs"] for round in self.rounds)
        return known.mean() * _BYTES_A_MERGE + hot * _BYTES_A_HOT_PAIR


class Costs:
    def __init__(self, small, large):
        self.small, self.large = small, large
        self._by_size = {small.bytes: (small, 1), large.bytes: (large, 1)}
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
        learning = large.calls["CoordinatorServer.round"]["cpu_seconds"]
        self.learn_a_symbol = learning / large.window_symbols
        dividing = small.calls[f"pieces of {FRAGMENTS}"]["cpu_seconds"]
        self.divide_a_byte = dividing / small.calls[FRAGMENTS]["reply_bytes"]
        self.of_pieces, self.of_joining = small.summing("_piece"), small.summing(FRAGMENTS)
        self.in_a_tree = {LEADING: small.summing(LEADING), FRAGMENTS: large.summing(FRAGMENTS)}

    def add_narrowed(self, size, run):
        self._by_size[size] = run, self.window_growth(size)

    def window_growth(self, size):
        """Over the small run's, by the rounds that both runs made with the same K."""
        pairs = zip(self.small.rounds, self.large.rounds, strict=False)
        same = [pair for pair in pairs if pair[0]["window_size"] == pair[1]["window_size"]]
        small, large = (sum(r["window_symbols"] for r in own) for own in zip(*same, strict=True))
        return self._grown(1, large / small, size)

    def words(self, size):
        return self._grown(self.small.words, self.large.words, size)

    def times_asked(self, name, size):
        return self._at(size, lambda run, _: run.calls[name]["calls"] / run.shards)

    def window_symbols(self, size):
        """Of all rounds together."""
        return self._at(size, lambda run, growth: run.window_symbols * growth)

    def request_bytes(self, size):
        return self._at(size, lambda run, _: run.request_bytes())

    def shard_seconds(self, name, size):
        """Of one call on all shards. More rounds do not add to the work, since they narrow."""
        a_word = max(run.calls[name]["cpu_seconds"] / run.words for run in (self.small, self.large))
        return a_word * self.words(size) / self.times_asked(name, size)

    def reply_bytes(self, name, size, share):
        """Of one call, summed over that share of all shards. Only fragments follow the share."""
        if name == LEADING:
            return self._at(size, lambda run, _: run.report_bytes())
        small = self.small
        overlap = math.log(small.window_bytes * small.shards / small.calls[name]["reply_bytes"])
        whole = self.window_symbols(size) * self.large.window_bytes / self.large.window_symbols
        return whole / self.times_asked(name, size) * share ** (overlap / math.log(small.shards))

    def _grown(self, small, large, size):
        power = math.log(large / small) / math.log(self.large.bytes / self.small.bytes)
        return small * (size / self.small.bytes) ** power

    def _at(self, size, of_run):
        sizes = sorted(self._by_size)
        values = [of_run(*self._by_size[each]) for each in sizes]
        return math.exp(np.interp(math.log(size), np.log(sizes), np.log(values)))
