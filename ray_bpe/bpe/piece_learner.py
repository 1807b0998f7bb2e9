"""SentencePiece's training on the rounds: an alphabet chosen from the counts, and then merges.

The rounds run on an ordinary model of bytes and characters. In it, whatever is outside the alphabet
is barred from merging. The pieces get their ids and scores only at the end: first the merged ones
in order, and then the alphabet.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, count

import numpy as np

from ray_bpe.bpe.core.eligibility import PieceLimit
from ray_bpe.bpe.core.history import Rules
from ray_bpe.bpe.core.learner import Learner, NextMerges
from ray_bpe.errors import ConfigError
from ray_bpe.pretokenize import shapes
from ray_bpe.pretokenize.piece_rules import BOUNDARY, SENTENCE_END, has_stray_space, shapes_of
from ray_bpe.pretokenize.pieces import piece_of, token_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.sentencepiece import SentencePiece
from ray_bpe.tokenizer.model import Model, byte_tokens
from ray_bpe.tokenizer.packed import PackedMerges, as_rows
from ray_bpe.tokenizer.scored import divisions, merged_by_score, shared_ranks


def alphabet_of(
    counts: Mapping[int, int], options: SentencePiece, known: Collection[bytes]
) -> list[bytes]:
    """List the characters that cover enough of the text beside the `known`, commonest first."""
    required = {token_of(character) for character in options.required_chars.replace(" ", "▁")}
    found = {chr(code).encode(): n for code, n in counts.items() if code != SENTENCE_END}
    found = dict.fromkeys(required, 0) | found
    ordered = sorted(found, key=lambda character: (-found[character], piece_of(character)))
    total, covered, taken = sum(found.values()), 0, set[bytes]()
    for character in sorted(ordered, key=lambda c: (c not in known, c not in required)):
        is_enough = total and np.float32(covered / total) >= np.float32(options.character_coverage)
        if is_enough and character not in required:
            break
        covered += found[character]
        taken.add(character)
    return [c for c in ordered if c in taken and c not in known and c[0] != BOUNDARY]


class PieceLearner(Learner):
    """Adds pieces to `base`. If that has none yet, they also fill the gaps among its ids."""

    def __init__(
        self,
        base: Model,
        next_merges: NextMerges,
        rules: Rules,
        characters: Mapping[int, int],
        max_token_length: int | None = None,
    ) -> None:
        options, old = base.recipe.sentencepiece, base.ordinary_tokens()
        assert options
        self._start = base
        self._gaps = [] if old else [i for i, token in enumerate(base.tokens) if not token]
        self._alphabet = alphabet_of(characters, options, {*old, *map(token_of, base.named)})
        usable = {*old, *self._alphabet}
        tokens = tuple(dict.fromkeys((*byte_tokens("raw"), *old, *self._alphabet)))
        ids, merges = {token: i for i, token in enumerate(tokens)}, as_rows(base.merges).copy()
        merges[:, :3] = np.array([ids.get(token, -1) for token in base.tokens])[merges[:, :3]]
        own = () if options.split_by_whitespace else (partial(has_stray_space, options),)
        rules = replace(rules, tie_break="shortest_text", vetoes=rules.vetoes + own)
        working = Model(tokens, PackedMerges(merges), {}, Recipe(), "unicode")
        super().__init__(working, next_merges, rules, {}, max_token_length)

        # A lone NUL has the shape of what never merges.
        texts = [text if text in usable else b"\0" for text in self._spellings.to_list()]
        largest = shapes.largest_shape(options.max_sentencepiece_length)
        limit = PieceLimit(shapes_of(texts, options), largest)
        self._history = replace(self._history, piece_limit=limit, first_ranks=shared_ranks(base))

    def grow(self, size: int, cutoff: int = 1, lookahead: int = 0) -> None:
        least = len(self._start.tokens) - len(self._gaps) + len(self._alphabet)
        if size < least:
            raise ConfigError(
                f"the text needs {len(self._alphabet):,} new characters: ask for at least "
                f"{least - size:,} more tokens, or lower --sentencepiece character_coverage"
            )
        super().grow(len(self._base.tokens) + size - least, cutoff, lookahead)

    def model(self) -> Model:
        start, learned = self._start, self.tokens[len(self._base.tokens) :]
        new = [*learned, *self._alphabet]
        if len(new) < len(self._gaps):
            raise ConfigError(
                f"the text gives only {len(new):,} pieces, too few to reach the id "
                f"{len(start.tokens) - 1:,}: give the special pieces lower ids"
            )
        ids = [i for i, _ in zip(chain(self._gaps, count(len(start.tokens))), new, strict=False)]
        tokens = [*start.tokens, *[b""] * (len(new) - len(self._gaps))]
        for i, token in zip(ids, new, strict=True):
            tokens[i] = token
        model = replace(start, tokens=tuple(tokens))
        assert start.recipe.sentencepiece
        if start.recipe.sentencepiece.library == "sentencepiece":
            scores = model.all_scores()
            scores[ids] = _scores_after(start, len(new))
            model = replace(model, scores=tuple(scores.tolist()))
            rows = as_rows(merged_by_score(model).merges)
        else:
            rows = np.vstack((as_rows(start.merges), divisions(model.ordinary_tokens(), learned)))
        counts = np.zeros(len(tokens), np.int64)
        counts[as_rows(start.merges)[:, 2]] = as_rows(start.merges)[:, 3]
        counts[ids[: len(learned)]] = self.merges.rows[len(start.merges) :, 3]
        rows[:, 3] = counts[rows[:, 2]]
        return replace(model, merges=PackedMerges(rows))


def _scores_after(old: Model, size: int) -> list[float]:
    """Return falling whole numbers below the old scores, each a float32 of its own.

    New pieces must merge last, as they did in training. Llama 2's spaces score -1e9.
    """
    if not old.scores:
        return [-float(k) for k in range(size)]
    scores = [np.floor(np.float32(old.all_scores().min()))]
    for _ in range(size):
        scores.append(min(scores[-1] - 1, np.nextafter(scores[-1], np.float32(-np.inf))))
    return list(map(float, scores[1:]))
