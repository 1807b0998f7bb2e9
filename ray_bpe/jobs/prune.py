"""`ray-bpe prune`: count how a corpus uses a tokenizer's tokens, and write a smaller one."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from ray_bpe.counts import mix
from ray_bpe.counts.parts import version_of
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.evaluation.pruning import MergeTree, without
from ray_bpe.evaluation.usage import Usage
from ray_bpe.formats import embedding_maps, native
from ray_bpe.formats.export import Export, render_folder, warn_of_left_out
from ray_bpe.formats.folder import TokenizerFolder
from ray_bpe.formats.reading import locate, read_given, read_model
from ray_bpe.formats.table import Features
from ray_bpe.jobs.estimate import Estimate
from ray_bpe.jobs.measuring import Measuring, Usages
from ray_bpe.jobs.status import checkpoint_of
from ray_bpe.logs import log, plural
from ray_bpe.settings.specs import PruneSpec
from ray_bpe.storage import own_files, versioned
from ray_bpe.storage.commit import Output
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Model


class Prune(Measuring[PruneSpec, Model]):
    def status_folder(self) -> Location | None:
        return checkpoint_of(self.spec)

    def plan(self) -> Sequence[Output]:
        spec, output = self.spec, self.to_write(self.spec.output)
        found = locate(tokenizer := self.to_read(spec.tokenizer), None)
        # Where a file stores its special tokens, others only separate documents, and get no id.
        given = replace(spec, special_tokens=None) if found.stores(Features.SPECIALS) else spec
        self._tree = MergeTree.of(old := read_given(tokenizer, given))
        self._size = self._checked_size()
        self.plan_tokenizers([self._tree])
        used = [source for source in spec.sources if source.weight != 0]
        if spec.sources and not used:
            raise ConfigError("every source has weight 0: give one a weight")
        self.plan_sources(own_files.TOKENIZER.below(output), used)
        mix.check_shares(used, list(self.sources), spec.temperature)
        inputs = [
            (source.name, reading.stored_settings(), list(map(version_of, files)))
            for source, files, reading in self.sources.values()
        ]
        weighting = mix.weighting(used, spec.temperature)
        rules = self._size, spec.min_documents, self.separators, spec.separator, weighting
        fingerprint = versioned.fingerprint(native.render(Export(old)), inputs, rules)
        self._output = TokenizerFolder(output, spec.overwrite, fingerprint)
        self._output.refuse_source(found.file)
        self._is_done = self._output.is_done()
        return [] if self._is_done else [self._output]

    def estimate(self) -> Estimate:
        estimate, (files, reasons) = super().estimate(), render_folder(self._tree.model)
        stored = sum(map(len, files.values())) * self._size // len(self._tree.model.tokens)
        return msgspec.structs.replace(estimate, stored_bytes=stored, not_written=reasons)

    def work(self) -> Usages:
        return [] if self._is_done else super().work()

    def commit(self, made: Usages) -> Model:
        spec, old, output = self.spec, self._tree.model, self._output.folder
        if self._is_done:
            log.info("%s already holds the result of these inputs and settings.", output)
            return read_model(output)
        weights = mix.Mix(spec.sources, self.totals, spec.temperature)
        formed = Usage.empty(len(old.tokens))
        for name, usage in made[0].items():
            usage.frequencies *= weights.multipliers[name]
            formed += usage
        if formed.totals.documents < (least := spec.min_documents or 0):
            raise InputError(
                f"the corpus has only {plural(formed.totals.documents, 'document')}, so "
                f"--min-documents {least} would remove every merge: if a token separates "
                "documents, name it with --separator"
            )
        removed = self._tree.leaves_to_remove(formed, self._size, least)
        model, old_ids = without(old, removed)
        files, reasons = render_folder(model, spec.scratch)
        id_map = embedding_maps.render_id_map(old_ids, len(old.tokens))
        about = self.run_record() | weights.record() | {"not_written": reasons}
        self._output.publish(ChainMap(files, {embedding_maps.ID_MAP_FILE: id_map}), about)
        warn_of_left_out(reasons)
        log.info(
            "Removed %s, of which %s never occurred. Wrote %s to %s.",
            *(plural(len(removed), "token"), f"{(formed.frequencies[removed] == 0).sum():,}"),
            *(plural(len(model.tokens), "token"), output),
        )
        return model

    def summary(self, result: Model) -> dict[str, Any]:
        return super().summary(result) | self._output.summary(len(result.tokens))

    def _checked_size(self) -> int:
        least, in_use = len(self._tree.fixed_ids()), sum(map(bool, self._tree.model.tokens))
        (size,) = self.spec.vocab_size or (in_use,)
        if size > in_use:
            raise ConfigError(
                f"vocab_size {size} is more than the tokenizer's {in_use} tokens: to add some, use "
                "`ray-bpe train --from`"
            )
        if size < least:
            raise ConfigError(
                f"vocab_size {size} is too small: the bytes and the special and added tokens stay, "
                f"so use {least} or more"
            )
        return size
