"""This module runs `ray-bpe eval`: it measures some tokenizers on a corpus, and makes a report."""

import logging
from collections.abc import Sequence
from functools import partial

from ray_bpe.errors import ConfigError
from ray_bpe.evaluation import FEW_DOCUMENTS
from ray_bpe.evaluation.figures import Report, evaluated
from ray_bpe.evaluation.opening import open_tokenizers
from ray_bpe.evaluation.page import render_page, samples_of
from ray_bpe.evaluation.worker import Meter
from ray_bpe.jobs.measuring import Measurement, list_sources
from ray_bpe.kernels.strings import Strings
from ray_bpe.logs import plural
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.config import Config
from ray_bpe.storage.credentials import redact
from ray_bpe.storage.location import Location

log = logging.getLogger(__name__)


class Evaluation(Measurement):
    """Making one opens the tokenizers and lists the files, so mistakes show before any work.

    `recipes` are for the tokenizers that store none, one for each in order. Without them, the
    config's own serves them all.
    """

    def __init__(
        self, tokenizers: Sequence[str], config: Config, recipes: Sequence[Recipe] = ()
    ) -> None:
        sources = list_sources(config)
        locations = [Location.of(url, config.input_storage_options) for url in tokenizers]
        opened = open_tokenizers(locations, recipes or [config.given_recipe], config.special_tokens)
        super().__init__(config, sources, opened)
        self._names = [redact(url) for url in tokenizers]

    def run(self, parallel: bool = False, min_documents: int = FEW_DOCUMENTS) -> Report:
        if parallel and len(self.sources) < 2:
            raise ConfigError("--parallel compares translations: give each as its own --input")
        usages = self.usages()
        evaluate = partial(evaluated, min_documents=min_documents, parallel=parallel)
        tokenizers = list(map(evaluate, self._names, self.vocabularies, usages))
        for tokenizer in tokenizers:
            if unknown := tokenizer.total.unknown_tokens:
                count = plural(unknown, "unknown token")
                log.warning("%s gave %s, which flatter its figures.", tokenizer.name, count)
        return Report(tokenizers, {name: usage.totals for name, usage in usages[0].items()})

    def page(self, report: Report) -> str:
        """The samples are read here, from the start of each source, whatever its splits were."""
        meters = [Meter(tokenizer, self.separators) for tokenizer in self.tokenizers]
        samples = {}
        for name, source in self.sources.items():
            texts = list(map(Strings.of_text, samples_of(meters[0], source.whole())))
            samples[name] = [
                [meter.encode(text).ids.tolist() for text in texts] for meter in meters
            ]
        return render_page(report, self.vocabularies, samples)
