"""This module turns settings into a goal: what to start from, what to learn and what to publish."""

import functools
import logging
from dataclasses import dataclass, replace
from itertools import islice

import msgspec

from ray_bpe.bpe.core.history import Rules
from ray_bpe.errors import ConfigError
from ray_bpe.formats import embedding_maps
from ray_bpe.formats.added_tokens import with_entries
from ray_bpe.formats.export import FILE_NAMES, files_left_out, render_folder, warn_of_left_out
from ray_bpe.jobs.conventions import conventions_of
from ray_bpe.jobs.start import RESERVED, Start, spare_names, start_of
from ray_bpe.limits import MAX_VOCAB_SIZE
from ray_bpe.logs import plural
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.settings.config import Config
from ray_bpe.settings.vocabulary import MAX_WORDS, SUPERWORDS_REGEX
from ray_bpe.storage import versioned
from ray_bpe.tokenizer.model import Conventions, Model, byte_tokens

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Goal:
    config: Config
    start: Start
    conventions: Conventions
    max_words: int | None = None  # only in the goal of a second stage

    @staticmethod
    def of(config: Config) -> "Goal":
        start = start_of(config)
        goal = Goal(config, start, conventions_of(config, start.base))
        goal._check()
        return goal

    @property
    def base(self) -> Model:
        return self.start.base

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The sizes of vocabulary to write, before any padding."""
        return [*self.config.vocab_size, *(self._old_size + more for more in self.config.add)]

    @functools.cached_property
    def ordinary_size(self) -> int:
        """The largest size that has no superwords."""
        if not (after := self.config.superwords_after):
            return max(self.sizes)
        return self.least_size + max(after - len(self.base.ordinary_tokens()), 0)

    @property
    def least_size(self) -> int:
        return len(self.base.tokens) + self.start.last_ids

    def for_superwords(self, base: Model) -> "Goal":
        """Return the goal of going on from `base` with the second pattern."""
        steps = steps_of(self.config.superwords_regex or SUPERWORDS_REGEX)
        start = self.start._replace(base=replace(base, recipe=base.recipe._replace(steps=steps)))
        return replace(self, start=start, max_words=self.config.max_words or MAX_WORDS)

    @property
    def _old_size(self) -> int:
        return self.config.first_new_id or (len(self.start.old.tokens) if self.start.old else 0)

    @functools.cached_property
    def pretokenizer(self) -> Pretokenizer:
        # Spare tokens are not looked for in the corpus, so counts serve any number of them.
        asked = self.config.special_tokens or ()
        tokens = [
            token
            for token in self.completed(self.base).added_tokens()
            if token.content in asked or not (token.special and RESERVED.fullmatch(token.content))
        ]
        return Pretokenizer(self.base.recipe, tokens)

    @property
    def rules(self) -> Rules:
        existing = {*self.base.tokens, *(entry.content.encode() for entry in self.start.last)}
        # Characters that outrank a rare pair still enter, so its count must be known.
        floor = max(self.config.min_frequency, 1) if self.base.unit == "byte" else 1
        config = self.config
        rules = Rules(config.tie_break, floor, frozenset(existing), config.hot_pair_window_size)
        if not config.parity:
            return rules
        # Hugging Face compares GPT-2's spellings, which is to compare the ids of `byte_level`.
        in_order = b"".join(byte_tokens(config.initial_alphabet or "raw"))
        return replace(rules, byte_ranks=bytes(map(in_order.index, range(256))))

    @property
    def fallback_ratio(self) -> float | None:
        ratio = self.config.primary_vocab_ratio
        return None if ratio == 1 else ratio

    @property
    def whole_words(self) -> list[bytes]:
        """Words that the starting model encodes as one token, whatever is learned."""
        return list(self.base.ordinary_tokens()) if self.base.whole_words else []

    @functools.cached_property
    def fingerprint(self) -> str:
        """It covers all settings that the sequence of merges depends on."""
        config, last = self.config, [entry.content for entry in self.start.last]
        limits = max(config.min_frequency, 1), config.max_token_length
        return versioned.fingerprint(_identity(self.base), last, config.tie_break, limits)

    @functools.cached_property
    def finish_fingerprint(self) -> tuple[object, ...]:
        """The settings that change the files but not the merges. Those of 0.1.0 give none."""
        model = self.completed(self.base)
        marks = {
            "added": model.added,
            "flags": model.flags,
            "conventions": msgspec.to_builtins(self.conventions),
            "pad_to_multiple": self.config.pad_to_multiple,
        }
        return tuple((name, mark) for name, mark in marks.items() if mark)

    @property
    def file_names(self) -> tuple[str, ...]:
        """All that a run may publish, other than `run.json`."""
        return (embedding_maps.NEW_TOKENS_FILE, embedding_maps.ID_MAP_FILE, *FILE_NAMES)

    def announce(self) -> None:
        """Say, before counting starts, what is known about the result already."""
        if self.start.old and (missing := self.start.old.missing_bytes()):
            log.info("The first new ids go to the %s without one.", plural(len(missing), "byte"))
        if (after := self.config.superwords_after) and after < len(self.base.ordinary_tokens()):
            log.info("There are over %d tokens already, so all new ones may be superwords.", after)
        if self.config.output:
            base = self.for_superwords(self.base).base if after else self.base
            warn_of_left_out(files_left_out(self.completed(base)), is_forecast=True)

    def completed(self, model: Model) -> Model:
        """Give a model the tokens that follow its merges, and its conventions."""
        last = (entry.at(len(model.tokens) + entry.id) for entry in self.start.last)
        return replace(with_entries(model, last), conventions=self.conventions)

    def padded(self, model: Model) -> Model:
        lacking = -len(model.tokens) % (self.config.pad_to_multiple or 1)
        if not lacking:
            return model
        used = {*model.tokens, *map(str.encode, model.named)}
        return model.with_specials(islice(spare_names(used), lacking))

    def render(self, model: Model) -> tuple[dict[str, bytes], dict[str, str]]:
        """Return the content of each file to publish, and the reason for each that is left out."""
        files, reasons = render_folder(model)
        if self.start.old:
            files = {
                embedding_maps.NEW_TOKENS_FILE: embedding_maps.render_new_tokens(
                    self.start.old, model
                ),
                **files,
            }
        return files, reasons

    def _check(self) -> None:
        if self.config.primary_vocab_ratio is not None and self.base.unit != "unicode":
            raise ConfigError("primary_vocab_ratio is for Unicode units: add --unit unicode")
        least = self.least_size
        if self.config.add and min(self.sizes) < least:
            raise ConfigError(
                f"add {min(self.config.add)} is too small: it counts the new special tokens and "
                f"the bytes that had no token, so use {least - self._old_size} or more"
            )
        if min(self.sizes, default=least) < least:
            raise ConfigError(
                f"vocab_size {min(self.sizes)} is too small: it counts the "
                f"{len(self.base.tokens)} tokens to start from and the special tokens, so use "
                f"{least} or more"
            )
        largest = max(self.sizes, default=0)
        if largest + -largest % (self.config.pad_to_multiple or 1) > MAX_VOCAB_SIZE:
            raise ConfigError(f"the vocabulary would pass {MAX_VOCAB_SIZE:,} tokens: ask for fewer")
        for method in ("superwords_after", "parity"):
            if getattr(self.config, method) and self.base.unit != "byte":
                raise ConfigError(f"{method} cannot be used with the unit 'unicode': use bytes")
        if (after := self.config.parity_after) and 0 < largest <= least + after:
            raise ConfigError(
                f"parity_after {after} leaves no room for parity: lower it, or ask for over "
                f"{least + after} tokens"
            )
        if self.config.superwords_after and 0 < largest <= self.ordinary_size:
            raise ConfigError(
                f"superwords_after {self.config.superwords_after} leaves no room for superwords: "
                f"lower it, or ask for over {self.ordinary_size} tokens"
            )


def _identity(model: Model) -> object:
    """Return all of a model that merges depend on, in the shape that release 0.1.0 hashed."""
    recipe, apart = model.recipe, model.ids_apart()
    fields = {
        "tokens": model.tokens,
        "merges": model.merges,
        "specials": {text: i for text, i in model.named.items() if i in apart},
        "pattern": recipe.version_1_pattern if recipe.fits_version_1 else recipe,
        "unit": model.unit,
        "whole_words": model.whole_words,
    }
    return msgspec.defstruct("Model", list(fields))(**fields)
