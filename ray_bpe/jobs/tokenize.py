"""`ray-bpe tokenize`: a corpus as shards of token ids. Only missing or damaged ones are made.

The corpus is divided into splits of `shard_size` stored bytes. In a plain run each split makes its
own shards, so none waits for the text before it. Even shards take a second pass. Either way, no
shard depends on which worker makes it, or when.
"""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ray_bpe.corpus.chats import ChatReading
from ray_bpe.corpus.files import no_fields_error
from ray_bpe.corpus.sample import take_sample
from ray_bpe.corpus.sources import Listed, list_whole_sources
from ray_bpe.counts.mix import check_shares
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.formats.foreign import read_any
from ray_bpe.jobs.estimate import Costs, Estimate, encoding_costs, encoding_memory, estimate_of
from ray_bpe.jobs.lifecycle import BaseJob
from ray_bpe.logs import log, plural
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.engines import uses_ray
from ray_bpe.runtime.pool import Demand
from ray_bpe.settings.specs import TokenizeSpec
from ray_bpe.storage import own_files
from ray_bpe.storage.commit import Output
from ray_bpe.storage.location import Location
from ray_bpe.token_shards.blend import blend_files, check_can_be_listed
from ray_bpe.token_shards.documents import DocumentEncoder
from ray_bpe.token_shards.folder import Manifest, ShardFolder
from ray_bpe.token_shards.parts import part_bytes
from ray_bpe.token_shards.passes import Made, Passes
from ray_bpe.token_shards.plan import Plan
from ray_bpe.token_shards.worker import TokenizingWorker

_SMALL_SHARD_FRACTION = 1 / 100  # of the usual one
# For estimates: the bytes of a compressed id and of a document's place, and the time for a byte.
_PARQUET_ID_BYTES, _INDEX_BYTES, _WRITING_SECONDS = 1.3, 16, 1.5e-9
# The same for a document in a part, and for a byte that goes through one.
_BYTES_BESIDE_IDS, _SORTING_SECONDS = 48, 4e-9


class Tokenize(BaseJob[TokenizeSpec, Made, Manifest]):
    def status_folder(self) -> Location:
        return self.to_write(self.spec.output)

    def plan(self) -> Sequence[Output]:
        spec, root = self.spec, self.to_write(self.spec.output)
        if spec.split_size:
            log.info("split_size has no effect here: the work is divided by --shard-size.")
        self._sources = self._listed(own_files.SHARDS.below(root))
        self._plan = plan = Plan(spec, read_any(self.to_read(spec.tokenizer), spec), self._sources)
        self._has_blend = plan.is_even and spec.layout == "megatron"
        if self._has_blend:
            check_can_be_listed(root)
        self._announce()
        self._output = ShardFolder(root, spec.overwrite, plan.fingerprint, plan.packing.layout)
        return [self._output]

    def _listed(self, own_urls: str) -> list[Listed]:
        spec = self.spec
        sources = [s for s in spec.all_sources() if s.weight != 0 or spec.no_mix]
        if spec.sources and not sources:
            raise ConfigError("every source has weight 0: give one a weight")
        if spec.is_mixed:
            check_shares(sources, [source.name for source in sources], spec.temperature)
        if not spec.chat_field:
            return list_whole_sources(spec, sources, own_urls)
        sources = [replace(source, text_field=None) for source in sources]
        listed = list_whole_sources(replace(spec, text_field=spec.chat_field), sources, own_urls)
        for file in (file for each in listed for file in each.files if file.format == "text"):
            raise no_fields_error("--chat-field", file)
        return [each._replace(reading=each.reading.as_group(ChatReading)) for each in listed]

    def _announce(self) -> None:
        bos, eos, model = self._plan.bos, self._plan.eos, self._plan.rules.model
        if self.spec.layout == "nanogpt":
            bos, eos = bos or eos, None
        if bos:
            log.info("Each document begins with %r, id %d.", bos, model.named[bos])
        if eos:
            log.info("Each document ends with %r, id %d.", eos, model.named[eos])
            if eos != model.roles.get("eos_token"):
                log.info("Give Megatron a tokenizer with that eos_token, for it to find the ends.")
        elif not (bos or self.spec.chat_field):
            log.info("No token ends a document.")

    def estimate(self) -> Estimate:
        spec, plan, allowance = self.spec, self._plan, self.allowance
        rules, packing = plan.rules, plan.packing
        pretokenizer = Pretokenizer(rules.model.recipe, rules.model.added_tokens())
        sample = take_sample(self._sources, pretokenizer, allowance.record_limit)
        tokens, seconds = encoding_costs(sample, DocumentEncoder(rules, allowance).count_tokens)
        documents, encodings = sample.documents, 2 if spec.total_tokens else 1
        tokens += documents * (bool(plan.bos) and not rules.chat)
        if spec.total_tokens:
            written = spec.total_tokens + tokens * plan.order.validation
            tokens, documents = written, documents * written / (tokens or 1)
        width = int(packing.id_type[-2:]) // 8
        id_bytes = _PARQUET_ID_BYTES if packing.layout == "parquet" else width + packing.has_masks
        stored = tokens * id_bytes + documents * _INDEX_BYTES
        in_parts = plan.is_even * (tokens * int(plan.order.id_type[-2:]) // 8)
        in_parts += plan.is_even * documents * _BYTES_BESIDE_IDS
        seconds = encodings * seconds + stored * _WRITING_SECONDS + in_parts * _SORTING_SECONDS
        shards = max(1 if plan.is_even else len(plan.tasks), tokens / packing.most_tokens)
        is_local, tasks = self._output.folder.is_local, len(plan.tasks)
        drafted = 0 if is_local else stored / shards
        has_cells = plan.order.is_shuffled and (uses_ray(spec.address) or not is_local)
        sorting = 3 * min(part_bytes(allowance), in_parts / min(shards, tasks))
        files = (len(packing.files()) + 1) * shards + plan.is_even * 4 * encodings * tasks

        def costs_with(workers: int) -> Costs:
            memory = encoding_memory(sample, workers) + workers * sorting
            scratch = workers * drafted + has_cells * 2 * in_parts
            return Costs(seconds, seconds / workers, memory, scratch, stored + in_parts, files)

        passes = encodings + spec.provenance
        return estimate_of(spec, self._sources, sample, tasks, costs_with, passes, tokens=tokens)

    def work(self) -> Made:
        plan, output = self._plan, self._output
        self._folder = folder = self.until_the_end.enter_context(output.held())
        output.claim(folder, {task.name: task.fingerprint for task in plan.tasks})
        rules = plan.rules, plan.packing, plan.order
        make = partial(TokenizingWorker, *rules, folder, output.name_ending, self.allowance)
        with self.workers(make, Demand.of(plan.tasks)) as pool:
            return Passes(plan, output, pool, self.progress).run()

    def commit(self, made: Made) -> Manifest:
        manifest = self._manifest(made)
        blends = blend_files(manifest, self._folder) if self._has_blend else {}
        self._output.publish(self._folder, manifest, made.outcomes, blends)
        files = sum(len(shard.files) for shard in manifest.shards)
        if found := files - sum(outcome.stored_files for outcome in made.outcomes.values()):
            log.info("%s of %s were there, and are intact.", f"{found:,}", plural(files, "file"))
        log.info(
            "%s holds %s of %s, in %s.",
            *(self._folder, plural(manifest.tokens, "token")),
            *(plural(manifest.documents, "document"), plural(len(manifest.shards), "shard")),
        )
        sizes = [shard.tokens for shard in manifest.shards]
        is_uneven = min(sizes) < _SMALL_SHARD_FRACTION * statistics.median_high(sizes)
        if is_uneven and manifest.layout == "megatron" and not blends:
            log.warning(
                "A shard has only %s, which may be too few for Megatron's --split. For a blend, "
                "pass --shuffle or --even-shards.",
                plural(min(sizes), "token"),
            )
        return manifest

    def _manifest(self, made: Made) -> Manifest:
        plan, order = self._plan, self._plan.order
        shards = [shard for receipt, _ in made.outcomes.values() for shard in receipt.shards]
        if plan.rules.chat and not any(shard.assistant_tokens for shard in shards):
            raise InputError(
                "no token of any conversation is the assistant's, so nothing would be learned: "
                "check that its messages have the role 'assistant'"
            )
        counts = Counter(shard.source for shard in shards)
        for name, source in made.sources.items():
            source.shards = counts[name]
        return Manifest(
            fingerprint=plan.fingerprint,
            tokenizer=plan.tokenizer,
            layout=plan.packing.layout,
            dtype=plan.packing.id_type,
            eos_id=plan.rules.eos_id,
            documents=sum(shard.documents for shard in shards),
            tokens=sum(shard.tokens for shard in shards),
            sources=made.sources,
            shards=shards,
            bos_id=plan.rules.bos_id,
            seed=order.seed if order.is_shuffled or order.validation else None,
            pack=plan.packing.row_tokens,
        )

    def summary(self, result: Manifest) -> dict[str, Any]:
        return super().summary(result) | result.as_dict()
