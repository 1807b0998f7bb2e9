"""`ray-bpe prune`: count how a corpus uses a tokenizer's tokens, and write a smaller one."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ray_bpe.counts import mix
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.evaluation.keeping import REMOVED_FILE, ids_to_keep, render_removed
from ray_bpe.evaluation.lines import Lines
from ray_bpe.evaluation.pruning import MergeTree, without
from ray_bpe.evaluation.quoting import quoted
from ray_bpe.evaluation.usage import Usage
from ray_bpe.formats import embedding_maps, native
from ray_bpe.formats.export import Export, render_folder, warn_of_left_out
from ray_bpe.formats.folder import TokenizerFolder
from ray_bpe.formats.found import read_text
from ray_bpe.formats.reading import locate, read_given, read_model
from ray_bpe.formats.table import Features
from ray_bpe.jobs.estimate import Estimate
from ray_bpe.jobs.measuring import Measuring, Usages
from ray_bpe.jobs.start import padded
from ray_bpe.jobs.status import checkpoint_of
from ray_bpe.logs import log, plural
from ray_bpe.settings.specs import PruneSpec
from ray_bpe.storage import own_files, versioned
from ray_bpe.storage.commit import Output
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Model

_NAMED_TOKENS = 10


class Prune(Measuring[PruneSpec, Model]):
    def status_folder(self) -> Location | None:
        return checkpoint_of(self.spec)

    def plan(self) -> Sequence[Output]:
        spec, output = self.spec, self.to_write(self.spec.output)
        found = locate(tokenizer := self.to_read(spec.tokenizer), None)
        # Where a file stores its special tokens, others only separate documents, and get no id.
        given = replace(spec, special_tokens=None) if found.stores(Features.SPECIALS) else spec
        self._tree = MergeTree.of(old := read_given(tokenizer, given))
        listed = read_text(self.to_read(spec.keep_tokens)) if spec.keep_tokens else ""
        self._fixed = self._tree.fixed_ids(kept := ids_to_keep(old, listed))
        self._size, self.min_lines = self._checked_size(), spec.min_lines or 0
        self.plan_tokenizers([self._tree])
        used = [source for source in spec.sources if source.weight != 0]
        if spec.sources and not used:
            raise ConfigError("every source has weight 0: give one a weight")
        self.plan_sources(own_files.TOKENIZER.below(output), used)
        mix.check_shares(used, list(self.sources), spec.temperature)
        inputs = [
            (source.name, reading.stored_settings(), [file.version for file in files])
            for source, files, reading in self.sources.values()
        ]
        weighting = mix.weighting(used, spec.temperature)
        rules = self._size, spec.min_documents, self.separators, spec.separator, weighting
        more = {"kept": sorted(kept), "lines": spec.min_lines, "multiple": spec.pad_to_multiple}
        given_rules = (item for item in more.items() if item[1])
        fingerprint = versioned.fingerprint(native.render(Export(old)), inputs, rules, *given_rules)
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
        is_common = self._is_common(formed, made[0].lines)
        removed = self._tree.leaves_to_remove(formed, self._size, is_common, self._fixed)
        model, old_ids = without(old, removed)
        model = padded(model, spec.pad_to_multiple)
        files, reasons = render_folder(model, spec.scratch)
        maps = {
            embedding_maps.ID_MAP_FILE: embedding_maps.render_id_map(old_ids, len(old.tokens)),
            REMOVED_FILE: render_removed(old, removed, formed),
        }
        about = self.run_record() | weights.record() | {"not_written": reasons}
        self._output.publish(ChainMap(files, maps), about)
        warn_of_left_out(reasons)
        log.info(
            "Removed %s, of which %s never occurred. Wrote %s to %s.",
            *(plural(len(removed), "token"), f"{(formed.frequencies[removed] == 0).sum():,}"),
            *(plural(len(model.tokens), "token"), output),
        )
        self._tell_of(removed, len(old_ids))
        return model

    def _is_common(self, formed: Usage, lines: Lines | None) -> NDArray[np.bool_]:
        """Say by id whether a token is in enough documents and lines."""
        if formed.totals.documents < (least := self.spec.min_documents or 0):
            raise InputError(
                f"the corpus has only {plural(formed.totals.documents, 'document')}, so "
                f"--min-documents {least} would remove every merge: if a token separates "
                "documents, name it with --separator"
            )
        is_common = formed.document_frequencies >= least
        if lines:
            if not (has_lines := self._tree.is_in_enough_lines(lines)).any():
                raise InputError(
                    f"no token is in {lines.most} distinct lines of the corpus, so --min-lines "
                    "would remove every merge: give more text, or break it into lines"
                )
            is_common &= has_lines
        return is_common

    def _tell_of(self, removed: list[int], kept: int) -> None:
        old = self._tree.model
        if removed:
            first = " ".join(quoted(old.tokens[i], 16) for i in sorted(removed)[:_NAMED_TOKENS])
            log.info("%s lists them for --keep-tokens. The first: %s", REMOVED_FILE, first)
        if self.spec.vocab_size and kept < self._size:
            log.warning(
                "Only %s are in enough documents and lines, and not the %s asked for: start from a "
                "larger tokenizer, or give more text.",
                *(plural(kept, "token"), f"{self._size:,}"),
            )
        if removed and old.conventions.chat_templates:
            log.warning(
                "This is a chat model's tokenizer. The tokens of its template stay, but the model "
                "can no longer write the removed ones: include its own answers in the corpus."
            )

    def summary(self, result: Model) -> dict[str, Any]:
        return super().summary(result) | self._output.summary(len(result.tokens))

    def _checked_size(self) -> int:
        least, in_use = len(self._fixed), sum(map(bool, self._tree.model.tokens))
        (size,) = self.spec.vocab_size or (in_use,)
        if size > in_use:
            raise ConfigError(
                f"vocab_size {size} is more than the tokenizer's {in_use} tokens: to add some, use "
                "`ray-bpe train --from`"
            )
        if size < least:
            raise ConfigError(
                f"vocab_size {size} is too small: the bytes, the special and added tokens, and "
                f"those of a chat template and --keep-tokens stay, so use {least} or more"
            )
        return size
