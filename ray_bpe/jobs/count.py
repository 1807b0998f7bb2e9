"""`ray-bpe count`: the count phase of training alone, with the output as its checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ray_bpe.counts.counting import Counting
from ray_bpe.counts.sources import demand_of, find_sources
from ray_bpe.counts.store import CountedSource, CountFolder, Store
from ray_bpe.counts.worker import CountWorker
from ray_bpe.jobs.estimate import Estimate
from ray_bpe.jobs.estimate_words import estimate_words
from ray_bpe.jobs.goal import pretokenizer_of
from ray_bpe.jobs.lifecycle import BaseJob
from ray_bpe.settings.specs import CountSpec
from ray_bpe.storage import own_files
from ray_bpe.storage.commit import Output
from ray_bpe.storage.location import Location


class Count(BaseJob[CountSpec, list[CountedSource], list[CountedSource]]):
    def status_folder(self) -> Location:
        return self.to_write(self.spec.output)

    def plan(self) -> Sequence[Output]:
        """Every source is counted once, whatever its weight."""
        sources = tuple(replace(source, weight=None, share=None) for source in self.spec.sources)
        spec, root = replace(self.spec, sources=sources), self.to_write(self.spec.output)
        self._pretokenizer = pretokenizer_of(spec)
        own_urls = own_files.CHECKPOINT.below(root)
        self._corpora, _ = find_sources(spec, (), self._pretokenizer, Store(root), own_urls)
        self._output = CountFolder(root, spec.overwrite, [c.record for c in self._corpora])
        return [self._output]

    def estimate(self) -> Estimate:
        return estimate_words(self.spec, [(self._corpora, self._pretokenizer)])

    def work(self) -> list[CountedSource]:
        self._folder = self.until_the_end.enter_context(self._output.held())
        make = partial(CountWorker, self._pretokenizer, self.allowance)
        with self.workers(make, demand_of(self._corpora)) as pool:
            store, interval = Store(self._folder), self.spec.checkpoint_interval
            counting = Counting(self._corpora, store, pool, interval)
            counting.run(self.progress)
            counting.verify_resumed()
        return [corpus.stored().counted for corpus in self._corpora]

    def commit(self, made: list[CountedSource]) -> list[CountedSource]:
        self._output.publish(self._folder, made)
        return made

    def summary(self, result: list[CountedSource]) -> dict[str, Any]:
        return super().summary(result) | {"sources": {each.name: each.totals for each in result}}
