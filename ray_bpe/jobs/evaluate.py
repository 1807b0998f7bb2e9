"""`ray-bpe eval`: how well some tokenizers encode a corpus, as a report and a page."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from ray_bpe.corpus.splits import Split, whole_files
from ray_bpe.errors import ConfigError
from ray_bpe.evaluation.figures import Report, evaluated
from ray_bpe.evaluation.opening import open_tokenizers
from ray_bpe.evaluation.page import render_page, samples_of
from ray_bpe.evaluation.usage import OwnTokenizer
from ray_bpe.evaluation.worker import Meter
from ray_bpe.jobs.measuring import Measuring, Usages
from ray_bpe.kernels.strings import Strings
from ray_bpe.logs import log, plural
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.specs import FEW_LINES, EvalSpec
from ray_bpe.storage.commit import OneFile, Output
from ray_bpe.storage.credentials import redact
from ray_bpe.tokenizer.tokenizer import Tokenizer

_TITLE = b"<title>Tokenizer evaluation</title>"


class Evaluate(Measuring[EvalSpec, Report]):
    def __init__(self, spec: EvalSpec, tokenizers: Sequence[str | Tokenizer] = ()) -> None:
        """`tokenizers` stand in place of the spec's, and may be in memory."""
        super().__init__(spec)
        self._given, self.min_lines = tokenizers or spec.tokenizers, spec.min_lines or FEW_LINES
        recipes = [replace(spec, pattern=None, regex=None, **vars(own)) for own in spec.recipes]
        self._recipes = list(map(Recipe.given_in, recipes or [spec]))

    def summary(self, result: Report) -> dict[str, Any]:
        """It is the same in every run."""
        report: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(result))
        return report

    def status_folder(self) -> None:
        """There is no folder of ours, so only the setting `status` can name one."""

    def plan(self) -> Sequence[Output]:
        if not self._given:
            raise ConfigError("there is no tokenizer to evaluate: give one or more")
        if self.spec.samples and not self.spec.html:
            raise ConfigError("--samples go in the page: name one with --html")
        self._output = OneFile(self.to_write(self.spec.html), _TITLE) if self.spec.html else None
        self.plan_sources(re.escape(str(self._output.file)) if self._output else None)
        if self.spec.parallel and len(self.sources) < 2:
            raise ConfigError("--parallel compares translations: give each as its own --input")
        stored = [self.to_read(each) for each in self._given if isinstance(each, str)]
        opened = iter(open_tokenizers(stored, self._recipes, self.spec.special_tokens))
        self.plan_tokenizers(
            [next(opened) if isinstance(t, str) else OwnTokenizer(t._model) for t in self._given]
        )
        return [self._output] if self._output else []

    def commit(self, made: Usages) -> Report:
        names = (redact(each) if isinstance(each, str) else repr(each) for each in self._given)
        few, parallel = self.spec.rare_documents, self.spec.parallel
        tokenizers = [
            evaluated(name, vocabulary, usages, few, parallel, usages.lines)
            for name, vocabulary, usages in zip(names, self.vocabularies, made, strict=True)
        ]
        for tokenizer in tokenizers:
            if unknown := tokenizer.total.unknown_tokens:
                count = plural(unknown, "unknown token")
                log.warning("%s gave %s, which flatter its figures.", tokenizer.name, count)
        report = Report(tokenizers, self.totals)
        if self._output:
            self._output.publish(self.page(report).encode())
            log.info("Wrote %s", self._output.file)
        return report

    def page(self, report: Report) -> str:
        """The samples are read here, from the start of each source, whatever its splits were."""
        if not self.spec.samples:  # a page is for sharing, and a corpus may not be
            return render_page(report, self.vocabularies, {})
        samples: dict[str, list[list[list[int]]]] = {name: [] for name in self.sources}
        texts: dict[str, list[str]] = {}
        for tokenizer in self.tokenizers:
            meter = Meter(tokenizer, self.separators, self.allowance)
            for name, (_, files, reading) in self.sources.items():
                if name not in texts:
                    texts[name] = samples_of(meter, Split(tuple(whole_files(files)), reading))
                encoded = (meter.encode(Strings.of_text(text)) for text in texts[name])
                samples[name].append([each.ids.tolist() for each in encoded])
        return render_page(report, self.vocabularies, samples)
