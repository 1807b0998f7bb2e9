"""The report of `eval`, made from token frequencies. Its fields are those of the JSON."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from msgspec.structs import astuple

from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import InputError
from ray_bpe.evaluation.lines import Lines
from ray_bpe.evaluation.usage import Usage, Vocabulary, unreachable_ids
from ray_bpe.jit import Int64s, MutInt64s, kernel
from ray_bpe.limits import MAX_VOCAB_SIZE
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer.model import Model, text_of
from ray_bpe.tokenizer.packed import as_rows
from ray_bpe.tokenizer.words import Merges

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


class Repeated(Token):
    lines: int  # distinct ones
    line: str  # the first of them, or its part around the token


class InFewLines(msgspec.Struct):
    ids: list[int]
    examples: list[Repeated]


class Waste(msgspec.Struct):
    """Tokens whose embeddings all the sources together would train little or never."""

    unused: Listed
    unreachable: Listed | None  # None for another kind of tokenizer
    in_few_documents: Listed
    min_documents: int
    in_few_lines: InFewLines | None  # None for another kind of tokenizer
    min_lines: int | None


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
    lines: Lines | None = None,
) -> Evaluated:
    recipe = vocabulary.model.recipe if vocabulary.model else Recipe()
    measure, sources, total = _Measures(vocabulary), {}, Usage.empty(len(vocabulary.tokens))
    for source, usage in usages.items():
        if not usage.frequencies.any():
            raise InputError(f"{name} drops all the text of {source!r}: leave one of them out")
        sources[source] = measure.figures(usage)
        total += usage
    return Evaluated(
        name=name,
        kind=vocabulary.kind,
        vocab_size=len(vocabulary.tokens),
        pattern=recipe.preset or recipe.pattern,
        steps=recipe.steps,
        normalize=recipe.normalize,
        sources=sources,
        total=measure.figures(total),
        waste=measure.waste(total, min_documents, lines),
        parity=_parity(sources) if parallel else None,
    )


class _Measures:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lengths = np.fromiter(map(len, vocabulary.tokens), np.int64)
        self._is_for_text = self._lengths > 0
        self._is_for_text[list(vocabulary.special_ids)] = False
        model = vocabulary.model
        self._undoable = _undoable_merges(model) if model else None

    def figures(self, usage: Usage) -> Figures:
        frequencies, tokens = usage.frequencies, int(usage.frequencies.sum())
        used, unknown_id = np.flatnonzero(frequencies != 0), self._vocabulary.unknown_id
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
            curve=None if self._undoable is None else _curve(self._undoable, frequencies),
        )

    def waste(self, usage: Usage, min_documents: int, lines: Lines | None) -> Waste:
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
            self._in_few_lines(usage, lines) if lines else None,
            lines.most if lines else None,
        )

    def _in_few_lines(self, usage: Usage, lines: Lines) -> InFewLines:
        ids = lines.rare[self._is_for_text[lines.rare]].astype(np.int64)
        texts = self._vocabulary.texts()
        examples = [
            Repeated(*astuple(token) + lines.example(token.id, texts))
            for token in self._least(ids, -usage.frequencies, usage)
        ]
        return InFewLines(ids.tolist(), examples)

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


def _undoable_merges(model: Model) -> Merges | None:
    """Return them if each token has one history of merges, which apply in the order of rank."""
    merges, ranks = as_rows(model.merges), np.full(len(model.tokens), -1)
    lefts, rights, results, _ = merges.T
    ranks[results] = own = np.arange(len(merges))
    skips_merges = model.whole_words or (ranks[list(model.added.values())] >= 0).any()
    is_in_order = (ranks[lefts] < own) & (ranks[rights] < own) & (ranks[results] == own)
    return merges if is_in_order.all() and not skips_merges else None


def _curve(merges: Merges, frequencies: Int64s) -> Curve:
    most, tokens = len(frequencies), np.empty(len(merges) + 1, np.int64)
    tokens[-1], least = frequencies.sum(), most - len(merges)
    _undo(merges.ravel(), frequencies.copy(), tokens)
    sizes = sorted({least, *(size for size in _CURVE_SIZES if least < size < most), most})
    return [(size, tokens.item(size - least)) for size in sizes]


@kernel
def _undo(merges: Int64s, counts: MutInt64s, tokens: MutInt64s) -> None:
    """Undo the merges, the last first: each use of a result becomes a use of both its parts.

    Set the tokens that the text takes, by the number of merges that are left.
    """
    for rank in range(len(tokens) - 2, -1, -1):
        left, right, uses = merges[4 * rank], merges[4 * rank + 1], counts[merges[4 * rank + 2]]
        counts[left] += uses
        counts[right] += uses
        tokens[rank] = tokens[rank + 1] + uses
