"""The goal of a training run: what to start from, what to learn and what to publish."""

import functools
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice

import msgspec

from ray_bpe.bpe.core.history import Rules
from ray_bpe.errors import ConfigError
from ray_bpe.formats import embedding_maps
from ray_bpe.formats.added_tokens import with_entries
from ray_bpe.formats.export import files_left_out, render_folder, warn_of_left_out
from ray_bpe.formats.huggingface_folder import check_model_type
from ray_bpe.jobs.start import RESERVED, Start, conventions_of, spare_names, start_of
from ray_bpe.limits import MAX_VOCAB_SIZE
from ray_bpe.logs import log, plural
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.pieces import token_of
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.settings.specs import CountSpec, TrainSpec
from ray_bpe.settings.vocabulary import MAX_WORDS, SUPERWORDS_REGEX
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Conventions, Model, byte_tokens


@dataclass(frozen=True)
class Goal:
    spec: TrainSpec
    start: Start
    conventions: Conventions
    max_words: int | None = None  # only in the goal of a second stage

    @staticmethod
    def of(spec: TrainSpec) -> "Goal":
        start = start_of(spec)
        goal = Goal(spec, start, conventions_of(spec, start.base))
        goal._check()
        return goal

    @property
    def base(self) -> Model:
        return self.start.base

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The sizes of vocabulary to write, before any padding."""
        return [*self.spec.vocab_size, *(self._old_size + more for more in self.spec.add)]

    @functools.cached_property
    def ordinary_size(self) -> int:
        """The largest size that has no superwords."""
        if not (after := self.spec.superwords_after):
            return max(self.sizes)
        return self.least_size + max(after - len(self.base.ordinary_tokens()), 0)

    @property
    def least_size(self) -> int:
        return len(self.base.tokens) + self.start.last_ids

    def for_superwords(self, base: Model) -> "Goal":
        """Return the goal of going on from `base` with the second pattern."""
        steps = steps_of(self.spec.superwords_regex or SUPERWORDS_REGEX)
        start = self.start._replace(base=replace(base, recipe=base.recipe._replace(steps=steps)))
        return replace(self, start=start, max_words=self.spec.max_words or MAX_WORDS)

    @property
    def _old_size(self) -> int:
        return self.spec.first_new_id or (len(self.start.old.tokens) if self.start.old else 0)

    @functools.cached_property
    def pretokenizer(self) -> Pretokenizer:
        # Spare tokens are not looked for in the corpus, so counts serve any number of them.
        asked = self.spec.special_tokens or ()
        tokens = [
            token
            for token in self.completed(self.base).added_tokens()
            if token.content in asked or not (token.special and RESERVED.fullmatch(token.content))
        ]
        return Pretokenizer(self.base.recipe, tokens)

    @property
    def rules(self) -> Rules:
        taken = {*self.base.tokens, *(entry.content.encode() for entry in self.start.last)}
        if self.base.recipe.sentencepiece:
            taken = {*self.base.ordinary_tokens(), *map(token_of, self.completed(self.base).named)}
        # Characters that outrank a rare pair still enter, so its count must be known.
        has_all = self.base.unit == "byte" or self.base.recipe.sentencepiece
        floor = max(self.spec.min_frequency, 1) if has_all else 1
        spec = self.spec
        rules = Rules(spec.tie_break, floor, frozenset(taken), spec.hot_pair_window_size)
        if not spec.parity:
            return rules
        # Hugging Face compares GPT-2's spellings, which is to compare the ids of `byte_level`.
        in_order = b"".join(byte_tokens(spec.initial_alphabet or "raw"))
        return replace(rules, byte_ranks=bytes(map(in_order.index, range(256))))

    @property
    def fallback_ratio(self) -> float | None:
        ratio = self.spec.primary_vocab_ratio
        return None if ratio == 1 else ratio

    @property
    def whole_words(self) -> list[bytes]:
        """Words that the starting model encodes as one token, whatever is learned."""
        return list(self.base.ordinary_tokens()) if self.base.whole_words else []

    @functools.cached_property
    def fingerprint(self) -> str:
        """It covers all settings that the sequence of merges depends on."""
        spec, last = self.spec, [entry.content for entry in self.start.last]
        limits = max(spec.min_frequency, 1), spec.max_token_length
        return versioned.fingerprint(_identity(self.base), last, spec.tie_break, limits)

    def result_fingerprint(self, of_merges: str, size: int) -> str:
        """Add the settings that change the files but not the merges. Defaults add nothing."""
        model = self.completed(self.base)
        finish = {
            "added": model.added,
            "flags": model.flags,
            "conventions": msgspec.to_builtins(self.conventions),
            "pad_to_multiple": self.spec.pad_to_multiple,
        }
        given = (item for item in finish.items() if item[1])
        return versioned.fingerprint(of_merges, size, self.fallback_ratio, *given)

    def announce(self) -> None:
        """Say, before counting starts, what is known about the result already, or stop for it."""
        if self.start.old and (missing := self.start.old.missing_bytes()):
            log.info("The first new ids go to the %s without one.", plural(len(missing), "byte"))
        if (after := self.spec.superwords_after) and after < len(self.base.ordinary_tokens()):
            log.info("There are over %d tokens already, so all new ones may be superwords.", after)
        warn_of_left_out(self.forecast(), is_forecast=True)

    def forecast(self) -> dict[str, str]:
        """Return the files that the output will lack, each with its reason, or stop for them."""
        if not self.spec.output:
            return {}
        base = self.for_superwords(self.base).base if self.spec.superwords_after else self.base
        if len(self.sizes) == 1:
            output = Location.of(self.spec.output, self.spec.output_storage_options)
            check_model_type(output, base.recipe, "change --output")
        return files_left_out(self.completed(base))

    def completed(self, model: Model) -> Model:
        """Give a model the tokens that follow its merges, and its conventions."""
        last = (entry.at(len(model.tokens) + entry.id) for entry in self.start.last)
        return replace(with_entries(model, last), conventions=self.conventions)

    def finished(self, learned: Model, size: int) -> Model:
        model = self.completed(learned)
        if len(model.tokens) < size:
            self._explain_shortfall(len(model.tokens), size)
        lacking = -len(model.tokens) % (self.spec.pad_to_multiple or 1)
        if not lacking:
            return model
        used = {*model.tokens, *map(str.encode, model.named)}
        return model.with_specials(islice(spare_names(used), lacking))

    def render(self, model: Model) -> tuple[Mapping[str, bytes], dict[str, str]]:
        """Return the content of each file to publish, and the reason for each that is left out."""
        files, reasons = render_folder(model, self.spec.scratch)
        if self.start.old:
            new_tokens = embedding_maps.render_new_tokens(self.start.old, model)
            files = ChainMap(files, {embedding_maps.NEW_TOKENS_FILE: new_tokens})
        return files, reasons

    def _explain_shortfall(self, reached: int, size: int) -> None:
        least = self.spec.min_frequency if self.spec.min_frequency > 1 else None
        limits = {
            "min_frequency": least,
            "max_token_length": self.spec.max_token_length,
            "max_words": self.max_words,
        }
        within = " and ".join(f"{key} {value}" for key, value in limits.items() if value)
        if (options := self.base.recipe.sentencepiece) and options.hard_vocab_limit:
            raise ConfigError(
                f"the corpus gives only {reached} tokens: ask for no more, or drop hard_vocab_limit"
            )
        log.warning(
            "The vocabulary is smaller than asked for, %d tokens and not %d: the corpus has no "
            "pair left to merge%s.",
            *(reached, size, within and f" within {within}"),
        )

    def _check(self) -> None:
        if self.spec.primary_vocab_ratio is not None and self.base.unit != "unicode":
            raise ConfigError("primary_vocab_ratio is for Unicode units: add --unit unicode")
        least = self.least_size
        if self.spec.add and min(self.sizes) < least:
            raise ConfigError(
                f"add {min(self.spec.add)} is too small: it counts the new special tokens and "
                f"the bytes that had no token, so use {least - self._old_size} or more"
            )
        if min(self.sizes, default=least) < least:
            raise ConfigError(
                f"vocab_size {min(self.sizes)} is too small: it counts the "
                f"{len(self.base.tokens)} tokens to start from and the special tokens, so use "
                f"{least} or more"
            )
        largest = max(self.sizes, default=0)
        if largest + -largest % (self.spec.pad_to_multiple or 1) > MAX_VOCAB_SIZE:
            raise ConfigError(f"the vocabulary would pass {MAX_VOCAB_SIZE:,} tokens: ask for fewer")
        for method in ("superwords_after", "parity"):
            if getattr(self.spec, method) and self.base.unit != "byte":
                raise ConfigError(f"{method} cannot be used with the unit 'unicode': use bytes")
        if (after := self.spec.parity_after) and 0 < largest <= least + after:
            raise ConfigError(
                f"parity_after {after} leaves no room for parity: lower it, or ask for over "
                f"{least + after} tokens"
            )
        if self.spec.superwords_after and 0 < largest <= self.ordinary_size:
            raise ConfigError(
                f"superwords_after {self.spec.superwords_after} leaves no room for superwords: "
                f"lower it, or ask for over {self.ordinary_size} tokens"
            )


def pretokenizer_of(spec: CountSpec) -> Pretokenizer:
    """Return that of every training run with these recipe and tokens."""
    return Goal.of(replace(spec.as_group(CountSpec), sources=()).as_group(TrainSpec)).pretokenizer


def _identity(model: Model) -> object:
    """Return all of a model that merges depend on, in the shape that stored fingerprints have."""
    recipe, apart = model.recipe, model.ids_apart()
    fields = {
        "tokens": model.tokens,
        "merges": tuple(model.merges),
        "specials": {text: i for text, i in model.named.items() if i in apart},
        "pattern": recipe.version_1_pattern if recipe.fits_version_1 else recipe.identity,
        "unit": model.unit,
        "whole_words": model.whole_words,
    }
    return msgspec.defstruct("Model", list(fields))(**fields)
