"""The report of `eval`, made from token frequencies. Its fields are those of the JSON."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import InputError
from ray_bpe.evaluation.usage import Usage, Vocabulary, unreachable_ids
from ray_bpe.jit import Int64s
from ray_bpe.limits import MAX_VOCAB_SIZE
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer.model import Model, text_of

TOGETHER = "(all)"
_LISTED_TOKENS = 10
# Sixteen to each doubling: the curve of an extension turns sharply where its new merges begin.
_CURVE_SIZES = {round(2 ** (i / 16)) for i in range(16 * MAX_VOCAB_SIZE.bit_length())}

Curve = list[tuple[int, int]]  # a vocabulary's size, and the tokens that the text takes with it


class Token(msgspec.Struct):
    id: int
    text: str | None  # None if it holds part of a character
    hex: str
    length: int  # in bytes
    count: int
    documents: int


class Figures(msgspec.Struct):
    """The figures of one tokenizer on some text."""

    bytes: int
    documents: int
    words: int
    tokens: int
    bytes_per_token: float
    tokens_per_word: float | None  # None if the text is all whitespace
    distinct_tokens: int
    vocab_used: float
    unknown_tokens: int
    round_trips: bool
    changes_text: bool
    longest: list[Token]
    rarest: list[Token]
    curve: Curve | None  # None if it cannot be exact


class Listed(msgspec.Struct):
    ids: list[int]
    examples: list[Token]


class Waste(msgspec.Struct):
    """Tokens whose embeddings all the sources together would train little or never."""

    unused: Listed
    unreachable: Listed | None  # None for another kind of tokenizer
    in_few_documents: Listed
    min_documents: int


class Parity(msgspec.Struct):
    """A comparison of sources that are translations of each other."""

    relative_tokens: dict[str, float]  # by source, against the one with the fewest
    gini: float


class Evaluated(msgspec.Struct):
    name: str
    kind: str
    vocab_size: int
    pattern: str | None  # None unless the recipe is a preset or has one step
    steps: Sequence[str]
    normalize: str | None
    sources: dict[str, Figures]
    total: Figures
    waste: Waste
    parity: Parity | None


class Report(msgspec.Struct):
    tokenizers: list[Evaluated]
    sources: dict[str, Totals]

    def groups(self) -> list[tuple[str, list[tuple[Evaluated, Figures]]]]:
        """Put the tokenizers side by side: on each source, and on all of several."""
        groups = [(name, [(t, t.sources[name]) for t in self.tokenizers]) for name in self.sources]
        together = TOGETHER, [(tokenizer, tokenizer.total) for tokenizer in self.tokenizers]
        return [*groups, together] if len(groups) > 1 else groups


def evaluated(
    name: str,
    vocabulary: Vocabulary,
    usages: Mapping[str, Usage],
    min_documents: int,
    parallel: bool,
) -> Evaluated:
    for source, usage in usages.items():
        if not usage.frequencies.any():
            raise InputError(f"{name} drops all the text of {source!r}: leave one of them out")
    recipe = vocabulary.model.recipe if vocabulary.model else Recipe()
    total = sum(usages.values(), Usage.empty(len(vocabulary.tokens)))
    measure = _Measures(vocabulary)
    sources = {source: measure.figures(usage) for source, usage in usages.items()}
    return Evaluated(
        name=name,
        kind=vocabulary.kind,
        vocab_size=len(vocabulary.tokens),
        pattern=recipe.preset or recipe.pattern,
        steps=recipe.steps,
        normalize=recipe.normalize,
        sources=sources,
        total=measure.figures(total),
        waste=measure.waste(total, min_documents),
        parity=_parity(sources) if parallel else None,
    )


class _Measures:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lengths = np.fromiter(map(len, vocabulary.tokens), np.int64)
        self._is_for_text = self._lengths > 0
        self._is_for_text[list(vocabulary.special_ids)] = False
        model = vocabulary.model
        self._undoable = model if model and _can_undo(model) else None

    def figures(self, usage: Usage) -> Figures:
        frequencies, tokens = usage.frequencies, int(usage.frequencies.sum())
        used, unknown_id = np.flatnonzero(frequencies), self._vocabulary.unknown_id
        return Figures(
            bytes=usage.totals.bytes,
            documents=usage.totals.documents,
            words=usage.words,
            tokens=tokens,
            bytes_per_token=usage.totals.bytes / tokens,
            tokens_per_word=tokens / usage.words if usage.words else None,
            distinct_tokens=len(used),
            vocab_used=int(self._is_for_text[used].sum()) / int(self._is_for_text.sum()),
            unknown_tokens=0 if unknown_id is None else int(frequencies[unknown_id]),
            round_trips=usage.round_trips,
            changes_text=usage.changes_text,
            longest=self._least(used, -self._lengths, usage),
            rarest=self._least(used, frequencies, usage),
            curve=_curve(self._undoable, frequencies) if self._undoable else None,
        )

    def waste(self, usage: Usage, min_documents: int) -> Waste:
        def listed(ids: Int64s, keys: Int64s) -> Listed:
            return Listed(ids.tolist(), self._least(ids, keys, usage))

        documents, model = usage.document_frequencies, self._vocabulary.model
        unused = np.flatnonzero(self._is_for_text & (documents == 0))
        few = np.flatnonzero(self._is_for_text & (documents > 0) & (documents < min_documents))
        return Waste(
            listed(unused, -self._lengths),
            listed(np.array(unreachable_ids(model), np.int64), -self._lengths) if model else None,
            listed(few, -usage.frequencies),
            min_documents,
        )

    def _least(self, ids: Int64s, keys: Int64s, usage: Usage) -> list[Token]:
        """Describe those of the ids that have the least keys."""
        listed = []
        for i in ids[np.argsort(keys[ids], kind="stable")[:_LISTED_TOKENS]].tolist():
            token = self._vocabulary.tokens[i]
            counts = int(usage.frequencies[i]), int(usage.document_frequencies[i])
            listed.append(Token(i, text_of(token), token.hex(), len(token), *counts))
        return listed


def _parity(sources: Mapping[str, Figures]) -> Parity:
    """Gini is the mean difference between two sources' tokens, over twice the mean."""
    costs = sorted(figures.tokens for figures in sources.values())
    differences = sum((2 * rank + 1 - len(costs)) * cost for rank, cost in enumerate(costs))
    relative = {source: figures.tokens / costs[0] for source, figures in sources.items()}
    return Parity(relative, differences / (len(costs) * sum(costs)))


def _can_undo(model: Model) -> bool:
    """Tell whether each token has one history of merges, which apply in the order of rank."""
    ranks = {merge.result: rank for rank, merge in enumerate(model.merges)}
    skips_merges = model.whole_words or any(i in ranks for i in model.added.values())
    return not skips_merges and all(
        ranks.get(left, -1) < rank and ranks.get(right, -1) < rank and ranks[result] == rank
        for rank, (left, right, result, _) in enumerate(model.merges)
    )


def _curve(model: Model, frequencies: Int64s) -> Curve:
    """Undo the merges, the last first: each use of a result becomes a use of both its parts."""
    counts = frequencies.tolist()
    size, tokens = len(model.tokens), sum(counts)
    curve = []
    for left, right, result, _ in reversed(model.merges):
        if size in _CURVE_SIZES or size == len(model.tokens):
            curve.append((size, tokens))
        counts[left] += counts[result]
        counts[right] += counts[result]
        size, tokens = size - 1, tokens + counts[result]
    return [(size, tokens), *reversed(curve)]
