"""`ray-bpe tokenize`: a corpus as shards of token ids. Only missing or damaged ones are made.

The corpus is divided into splits of `shard_size` stored bytes, and each split makes its own shards.
So no shard waits for the text before it, and none depends on which worker makes it, or when.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from ray_bpe.corpus.files import no_fields_error
from ray_bpe.corpus.sample import take_sample
from ray_bpe.corpus.sources import Listed, list_whole_sources
from ray_bpe.corpus.splits import Split, make_splits, segments_of
from ray_bpe.corpus.totals import Totals, check_totals
from ray_bpe.errors import ConfigError, did_you_mean
from ray_bpe.formats.reading import read_given
from ray_bpe.jobs.estimate import Costs, Estimate, encoding_costs, encoding_memory, estimate_of
from ray_bpe.jobs.lifecycle import BaseJob
from ray_bpe.logs import log, plural
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.pool import Demand
from ray_bpe.runtime.tasks import run_tasks
from ray_bpe.settings.specs import TokenizeSpec
from ray_bpe.storage import own_files, versioned
from ray_bpe.storage.commit import Output
from ray_bpe.storage.credentials import redact
from ray_bpe.storage.location import Location
from ray_bpe.token_shards.documents import Rules
from ray_bpe.token_shards.folder import (
    Manifest,
    Receipt,
    ShardFolder,
    SourceTotals,
    TokenizerRecord,
)
from ray_bpe.token_shards.layouts import LAYOUTS
from ray_bpe.token_shards.worker import Outcome, Packing, Task, TokenizingWorker
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import END_OF_TEXT, Model

_DEFAULT_SPLITS = 16
_SMALLEST_DEFAULT_SHARD, _LARGEST_DEFAULT_SHARD = 16_000_000, 256_000_000
_SMALLEST_SPLIT = 64_000
# For estimates: the bytes of a compressed id and of a document's place, and the time for a byte.
_PARQUET_ID_BYTES, _INDEX_BYTES, _WRITING_SECONDS = 1.3, 16, 1.5e-9
# How models name these two kinds of token.
_ENDS_A_TEXT = re.compile(r"end.?of.?(text|sentence)|^</s>$|^\Weos\W$", re.IGNORECASE).search
_ENDS_A_TURN = re.compile(r"im_end|eot|turn|^<\|end\|>$", re.IGNORECASE).search


class Plan:
    def __init__(self, spec: TokenizeSpec, model: Model, sources: Sequence[Listed]) -> None:
        assert spec.layout and spec.tokenizer
        name = redact(spec.tokenizer)
        _check_has_fields(sources, spec.keep)
        _check_has_tokens(model, spec)
        self._tokenizer = TokenizerRecord.of(name, model)
        self.eos = None if spec.no_eos else _eos_token(model, spec.eos_token)
        eos_id = model.named[self.eos] if self.eos else None
        self.rules = Rules(model, eos_id, spec.match_specials, spec.keep)
        id_type = LAYOUTS[spec.layout].id_type(len(model.tokens), spec.id_bits)
        size = spec.shard_size or _default_shard_size(sources)
        stored_name = name if spec.layout == "datatrove" else ""
        self.packing = Packing(spec.layout, id_type.name, size // id_type.itemsize, stored_name)
        settings = versioned.fingerprint(
            self._tokenizer.digest,
            Pretokenizer(model.recipe, model.added_tokens()).stored_settings(),
            self.rules[1:],
            self.packing,
        )
        fingerprint = partial(_fingerprint, settings, self.rules, model.missing_bytes())
        self.tasks = _tasks(sources, max(size, _SMALLEST_SPLIT), fingerprint)
        self.fingerprint = versioned.fingerprint([task.fingerprint for task in self.tasks])

    def manifest(self, receipts: Sequence[Receipt]) -> Manifest:
        """`receipts` has one for each task. A source with no text is refused."""
        sources = {task.source: SourceTotals(0, 0, 0, Totals()) for task in self.tasks}
        for task, receipt in zip(self.tasks, receipts, strict=True):
            source = sources[task.source]
            source.shards += len(receipt.shards)
            source.documents += receipt.totals.documents
            source.tokens += sum(shard.tokens for shard in receipt.shards)
            source.text += receipt.totals
        for name, source in sources.items():
            check_totals(name, source.text)
        return Manifest(
            fingerprint=self.fingerprint,
            tokenizer=self._tokenizer,
            layout=self.packing.layout,
            dtype=self.packing.id_type,
            eos_id=self.rules.eos_id,
            documents=sum(source.documents for source in sources.values()),
            tokens=sum(source.tokens for source in sources.values()),
            sources=sources,
            shards=[shard for receipt in receipts for shard in receipt.shards],
        )


def _eos_token(model: Model, given: str | None) -> str:
    """By default it is the one that the tokenizer's folder names, where Megatron looks too."""
    token, named = given or model.roles.get("eos_token"), model.named
    if token is None:
        count = plural(len(model.specials), "special token")
        raise ConfigError(
            f"the tokenizer has {count}, and names no EOS: name the token that ends a document "
            "with --eos-token, or pass --no-eos"
        )
    if token not in named:
        remedy = did_you_mean(token, named) if named else "give it with --special too"
        raise ConfigError(f"the tokenizer has no special token {token!r}; {remedy}")
    chats = "".join(model.conventions.chat_templates.values())
    ends_turns = _ENDS_A_TURN(token) or token in chats or "eos_token" in chats
    rival = next((t for t in model.specials if _ENDS_A_TEXT(t) and named[t] != named[token]), None)
    if rival and ends_turns and not given and token != END_OF_TEXT:
        raise ConfigError(
            f"the tokenizer's EOS, {token!r}, ends the turns of a chat, and it has {rival!r} too: "
            "name the one that ends a document with --eos-token"
        )
    return token


def _check_has_tokens(model: Model, spec: TokenizeSpec) -> None:
    if lacking := {*spec.added_tokens, spec.bos_token} - {*model.named, None}:
        raise ConfigError(
            f"the tokenizer lacks {min(map(str, lacking))!r}, and only train adds tokens: remove "
            "it from added_tokens or bos_token"
        )


def _check_has_fields(sources: Sequence[Listed], keep: Sequence[str]) -> None:
    plain = (file for source in sources for file in source.files if file.format == "text")
    if keep and (file := next(plain, None)):
        raise no_fields_error("--keep", file)


def _default_shard_size(sources: Sequence[Listed]) -> int:
    """Smaller for a small corpus, so that several workers can share it."""
    size = sum(file.size for source in sources for file in source.files) // _DEFAULT_SPLITS
    return min(max(size, _SMALLEST_DEFAULT_SHARD), _LARGEST_DEFAULT_SHARD)


def _tasks(
    sources: Sequence[Listed], size: int, fingerprint: Callable[[str, Split], str]
) -> list[Task]:
    # With no bound on its names, a split does not depend on where the corpus lies.
    splits = [
        (source.name, split)
        for source, files, reading in sources
        for split in make_splits(segments_of(files, reading, size), reading, size, math.inf)
    ]
    digits = max(5, len(str(len(splits))))
    return [
        Task(split, f"{number:0{digits}}", source, fingerprint(source, split))
        for number, (source, split) in enumerate(splits)
    ]


def _fingerprint(
    settings: str, rules: Rules, missing: list[bytes], source: str, split: Split
) -> str:
    """What earlier releases lacked or did otherwise counts only where it can change the ids."""
    segments = [
        (*file.version, file.format, file.compression, start, end)
        for file, start, end, *_ in split.segments
    ]
    reading, model = dict(vars(split.reading)), rules.model
    separator, newer = reading.pop("separator"), list[object]()
    del reading["dataset_split"]
    if split.reading.one_split:
        newer.append(split.reading.one_split)
    is_plain = any(segment.file.may_be_plain for segment in split.segments)
    if is_plain and (separator or rules.match_specials or END_OF_TEXT not in model.specials):
        newer.append(separator)
    if reading["on_invalid"] == ("replace" if model.unknown_id is None else "skip"):
        newer += missing
    in_order = msgspec.defstruct("Reading", list(reading))(**reading)
    return versioned.fingerprint(settings, source, in_order, segments, *newer)


class Tokenize(BaseJob[TokenizeSpec, list[Outcome], Manifest]):
    def status_folder(self) -> Location:
        return self.to_write(self.spec.output)

    def plan(self) -> Sequence[Output]:
        spec, root = self.spec, self.to_write(self.spec.output)
        if spec.split_size:
            log.info("split_size has no effect here: the work is divided by --shard-size.")
        sources = list_whole_sources(spec, spec.all_sources(), own_files.SHARDS.below(root))
        self._plan = Plan(spec, read_given(self.to_read(spec.tokenizer), spec), sources)
        self._sources = sources
        self._announce()
        self._output = ShardFolder(root, spec.overwrite, self._plan.fingerprint)
        return [self._output]

    def _announce(self) -> None:
        eos, rules = self._plan.eos, self._plan.rules
        if eos is None:
            log.info("No token ends a document.")
            return
        log.info("Each document ends with %r, id %d.", eos, rules.eos_id)
        if eos != rules.model.roles.get("eos_token"):
            log.info("Give Megatron a tokenizer with that eos_token, for it to find the ends.")

    def estimate(self) -> Estimate:
        plan, packing, allowance = self._plan, self._plan.packing, self.allowance
        encoder = Encoder(plan.rules.model, warns=False, cache_bytes=allowance.cache_bytes())
        sample = take_sample(self._sources, encoder.pretokenizer, allowance.record_limit)
        tokens, seconds = encoding_costs(sample, lambda texts: len(encoder.encode(texts)))
        id_bytes = (
            _PARQUET_ID_BYTES if packing.layout == "parquet" else int(packing.id_type[-2:]) // 8
        )
        stored = tokens * id_bytes + sample.documents * _INDEX_BYTES
        seconds += stored * _WRITING_SECONDS
        shards = max(len(plan.tasks), tokens / packing.most_tokens)
        drafted = 0 if self._output.folder.is_local else stored / shards

        def costs_with(workers: int) -> Costs:
            memory, files = encoding_memory(sample, workers), 3 * shards
            return Costs(seconds, seconds / workers, memory, workers * drafted, stored, files)

        tasks = len(plan.tasks)
        return estimate_of(self.spec, self._sources, sample, tasks, costs_with, tokens=tokens)

    def work(self) -> list[Outcome]:
        """Return the outcome of each split, in the plan's order."""
        plan, tasks = self._plan, self._plan.tasks
        self._folder = folder = self.until_the_end.enter_context(self._output.held())
        self._output.claim(folder, {task.name: task.fingerprint for task in tasks})
        make = partial(TokenizingWorker, plan.rules, plan.packing, folder, self.allowance)
        with self.workers(make, Demand.of(tasks)) as pool:
            self.progress.begin("tokenizing", sum(task.stored_bytes for task in tasks))
            replies = run_tasks(pool, TokenizingWorker.make, tasks, self.progress)
            outcomes = {reply.task.name: reply.result for reply in replies}
        return [outcomes[task.name] for task in tasks]

    def commit(self, made: list[Outcome]) -> Manifest:
        manifest = self._plan.manifest([outcome.receipt for outcome in made])
        self._output.publish(self._folder, manifest, [task.name for task in self._plan.tasks])
        files = sum(len(shard.files) for shard in manifest.shards)
        if found := files - sum(outcome.stored_files for outcome in made):
            log.info("%s of %s were there, and are intact.", f"{found:,}", plural(files, "file"))
        log.info(
            "%s holds %s of %s, in %s.",
            *(self._folder, plural(manifest.tokens, "token")),
            *(plural(manifest.documents, "document"), plural(len(manifest.shards), "shard")),
        )
        return manifest

    def summary(self, result: Manifest) -> dict[str, Any]:
        return super().summary(result) | result.as_dict()
