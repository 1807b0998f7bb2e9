"""Applies a recipe and added tokens to documents, which gives their pretokens."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ray_bpe.jit import MutInt64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.logs import log
from ray_bpe.pretokenize.classes import class_table, unicode_digest
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.pretokenize.pieces import BYTE_PIECES, END_OF_TEXT, AddedToken, Pieces, token_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.pretokenize.separator import Separator
from ray_bpe.pretokenize.stages import NO_SPACE, SlowStep


class Pretokenizer:
    """Divides valid UTF-8 into pretokens that cover it.

    A special token is one pretoken, and no other pretoken spells it. A preset with a `dialect` runs
    on `mask_scanner`, and any other recipe in `stages`. The tables of both travel with this object,
    so workers class characters as the driver's `regex` does. Making one imports the kernels that it
    will call, and no others, which has them compiled ahead.

    SentencePiece's training looks for no token in raw text. It takes their spellings out of its
    sentences, and these are divided where no piece could span the place.
    """

    def __init__(self, recipe: Recipe, specials: Sequence[str | AddedToken]) -> None:
        self.recipe, self._reserved = recipe, list[str]()
        if (options := recipe.sentencepiece) and not recipe.joins:
            self.recipe = recipe = recipe.for_sentences()
            self._reserved = sorted(AddedToken.of(token).content for token in specials)
            spellings = [*self._reserved, *BYTE_PIECES * options.byte_fallback]
            spellings += filter(None, [options.pretokenization_delimiter])
            self.separator = Separator(recipe, (), list(map(token_of, spellings)))
        else:
            self.separator = Separator(recipe, specials)
        self.specials = self.separator.specials
        dialect = PRESETS[recipe.preset].dialect if recipe.preset else None
        self.unicode_digest = unicode_digest(bool(dialect and dialect.simple_spaces))
        self.mask_scanner, self.stages = None, list[Any]()
        if dialect:
            from ray_bpe.pretokenize.masks import MaskScanner

            self.mask_scanner = MaskScanner(class_table(dialect.simple_spaces), dialect)
        elif recipe.steps:
            from ray_bpe.pretokenize.compiler.scanner import stages_of

            self.stages = stages_of(recipe.steps)
        # Later stages work within the pieces of the first, so its cuts hold for them too.
        self.cutter: Any = self.mask_scanner or next(iter(self.stages), None)
        if options:
            from ray_bpe.pretokenize.pair_scanner import PairScanner
            from ray_bpe.pretokenize.piece_cuts import PieceCuts

            joins, self.cutter = recipe.joins, PieceCuts(recipe)
            last = PairScanner.of_joins(joins) if joins else PairScanner.for_training(options)
            self.stages = [*self.stages, last]
        # A Ray worker has no handler, and would only repeat what its driver has said.
        if log.hasHandlers():
            for stage in self.stages:
                if isinstance(stage, SlowStep):
                    _warn_of_slow_step(stage.step, stage.reason, stage is self.stages[0])

    @property
    def cuts_as_version_1(self) -> bool:
        """Whether `TextCuts` finds the cuts that version 1 of stored counts used for this recipe.

        Version 1 cut the text of a custom pattern at special tokens only.
        """
        has_derived_cuts = self.stages and not isinstance(self.stages[0], SlowStep)
        return not (has_derived_cuts and self.recipe.fits_version_1)

    def stored_settings(self) -> dict[str, Any]:
        """Return all that the pretokens depend on, as stored counts record it."""
        if self.recipe.sentencepiece:
            of_sentences = {"special_tokens": self._reserved, "unicode_tables": "9.0"}
            return self.separator.stored_settings() | self.recipe.stored_pieces() | of_sentences
        return {
            **self.recipe.stored_steps(),
            **self.separator.stored_settings(),
            "unicode_tables": self.unicode_digest,
        }

    def further_separator(self, setting: str | None) -> str | None:
        """Return what divides plain text under the setting `separator`, besides special tokens."""
        text = setting or END_OF_TEXT
        is_special = any(token.special and token.content == text for token in self.separator.tokens)
        return None if is_special or text == "none" else text

    def pretokenize(self, documents: Strings) -> Strings:
        return self.pretokenize_pieces(self.separator.separate(documents))

    def pretokenize_pieces(self, pieces: Pieces, space: MutInt64s = NO_SPACE) -> Strings:
        """The offsets may be written in `space`, since new pages cost as much as the scan."""
        strings, kinds = pieces.strings, pieces.kinds
        if self.mask_scanner:
            return self.mask_scanner.scan(strings, kinds, space)
        for stage in self.stages[:-1]:
            bounds, strings = strings.offsets, stage.scan(strings, kinds, NO_SPACE)
            kinds = np.repeat(kinds, np.diff(np.searchsorted(strings.offsets, bounds)))
        return self.stages[-1].scan(strings, kinds, space) if self.stages else strings


@functools.cache
def _warn_of_slow_step(step: str, reason: str, is_first: bool) -> None:
    log.warning(
        "The pattern %r does not compile, because it has %s. It runs through the `regex` library, "
        "which scans about 200 times slower and does not gain from threads.%s",
        step,
        reason,
        " Text files can be divided among workers only at special tokens." if is_first else "",
    )
