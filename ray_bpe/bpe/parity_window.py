"""Parity-aware training on a window of several texts, with the steps of the sequential trainer.

Each step goes to the language that is compressed least. A step is logged as that language's number
if it makes a merge, and as the number's complement (~) if the language has no pair left to merge.
Such a language is spent. Idle steps count among the recent ones too, as in Hugging Face.

The texts lie end to end in one `Window`, and no pair's number is shared between them. So a pair's
total is its count in one text, and each language can queue its own pairs in a heap of its own. A
hash table finds the same pair in the other texts, where it is merged too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_bpe.bpe.core import sequential
from ray_bpe.bpe.core.heap import Heap
from ray_bpe.bpe.core.history import Request
from ray_bpe.bpe.core.ranking import Threshold
from ray_bpe.bpe.core.sequential import DONE, MERGES, NO_PAIR, NOT_POSTED, PAIRS, Window
from ray_bpe.bpe.core.window import Learned, laid_out, run_to_the_end
from ray_bpe.jit import Int64s, MutInt32s, MutInt64s, inline, kernel
from ray_bpe.jit.loader import Array
from ray_bpe.kernels.bits import leading_zeros, signed, unsigned
from ray_bpe.kernels.pair_table import mix, pair_key
from ray_bpe.kernels.strings import Counts, offsets_of
from ray_bpe.tokenizer.words import Words

Floats = Annotated[NDArray[np.float64], Array(np.float64, is_written=True)]

NOBODY = -1
_FAIR_SHARES = 2  # of the window's steps, which a language may have before it is passed over
_HEAP_ITEMS_A_NODE = 9  # three entries, since a merged node makes two pairs at most


class Balance(NamedTuple):
    """The settings of parity. Texts are numbered: the languages, and then their parallel texts."""

    languages: int
    ratios: tuple[float, ...] = ()  # by language; with none, there are parallel texts
    after: int = 0  # the ordinary merges that come first
    window: int = 0  # in steps; 0 for no window

    @property
    def texts(self) -> int:
        return self.languages * (1 if self.ratios else 2)


class Turns(NamedTuple):
    log: MutInt64s  # every step so far, and room for more
    size: MutInt64s  # one item: the number of steps
    recent: MutInt64s  # by language: its steps within the window
    is_spent: MutInt64s  # by language
    first_lengths: Floats  # by language; with parallel texts these and the ratios are all 1
    ratios: Floats
    window: int
    quota: int  # the most recent steps that a language may have, and still be picked

    @staticmethod
    def after(log: Int64s, room: int, balance: Balance, first_lengths: Int64s) -> "Turns":
        count, window, ones = balance.languages, balance.window, np.ones(balance.languages)
        recent = log[max(len(log) - window, 0) :]
        fractions = np.arange(1, window + 1) / max(window, 1)
        return Turns(
            log=np.pad(log, (0, room)),
            size=np.array([len(log)]),
            recent=np.bincount(np.maximum(recent, ~recent), minlength=count),
            is_spent=np.bincount(~log[log < 0], minlength=count),
            first_lengths=first_lengths.astype(np.float64) if balance.ratios else ones,
            ratios=np.array(balance.ratios, np.float64) if balance.ratios else ones,
            window=window,
            quota=int(np.count_nonzero(fractions <= _FAIR_SHARES / count)),
        )


@inline
def _neediest(turns: Turns, lengths: Int64s, quota: int) -> int:
    chosen, lowest = NOBODY, np.inf
    for language in range(len(lengths)):
        if not turns.is_spent[language] and turns.recent[language] <= quota:
            compression = turns.first_lengths[language] / lengths[language] / turns.ratios[language]
            if chosen == NOBODY or compression < lowest:
                chosen, lowest = language, compression
    return chosen


@inline
def whose_turn(turns: Turns, lengths: Int64s) -> int:
    """Return NOBODY if all are spent. `lengths` has each language's measure, in tokens."""
    chosen = _neediest(turns, lengths, turns.quota)
    if chosen != NOBODY:
        return chosen
    # All that are not spent are over their quota. Hugging Face then lets the first language idle.
    # If that is over its quota too, it never returns, and here the quota gives way.
    chosen = _neediest(turns, lengths, turns.window)
    return 0 if chosen != NOBODY and turns.recent[0] <= turns.quota else chosen


@inline
def log_step(turns: Turns, step: int) -> None:
    size = turns.size[0]
    turns.log[size], turns.size[0] = step, size + 1
    turns.recent[max(step, ~step)] += 1
    if size >= turns.window:
        oldest = turns.log[size - turns.window]
        turns.recent[max(oldest, ~oldest)] -= 1
    if step < 0:
        turns.is_spent[~step] = 1


class _Texts(NamedTuple):
    lengths: MutInt64s  # by text: its weighted symbols, in and out of the window
    thresholds: MutInt64s  # by language
    floor: int
    heap_starts: MutInt64s  # by text: where its part of the heap's entries starts
    heap_sizes: MutInt64s  # by language
    text_of: MutInt32s  # by pair
    buckets: MutInt32s  # by a hash of two symbols: the latest pair there
    next_in_bucket: MutInt32s  # by pair
    starved: MutInt64s  # one item: the language that ran out of hot pairs, or NOBODY


def learn_in_turns(
    fragments: Sequence[Counts],
    request: Request,
    thresholds: Sequence[int],
    turns: Turns,
    lengths: MutInt64s,
) -> tuple[Learned, int]:
    """Take steps until a language's best pair is below its threshold, and return that language.

    `turns` and `lengths` are brought up to date.
    """
    parts = [Words.from_strings(text.strings) for text in fragments]
    sizes = np.concatenate([np.diff(part.offsets) for part in parts])
    words = Words(np.concatenate([part.symbols for part in parts]), offsets_of(sizes))
    counts = np.concatenate([text.counts for text in fragments])
    first_nodes = offsets_of(np.array([len(p.symbols) + len(p.offsets) - 1 for p in parts]))
    # Every pair needs postings, since another language may pick it.
    window, heap, fresh = laid_out(words, counts, request, Threshold(1), first_nodes[1:-1])
    texts = _Texts(
        lengths=lengths,
        thresholds=np.array(thresholds, np.int64),
        floor=request.rules.floor,
        heap_starts=_HEAP_ITEMS_A_NODE * first_nodes,
        heap_sizes=np.zeros(len(thresholds), np.int64),
        text_of=np.empty(len(window.pairs), np.int32),
        buckets=np.full(2 << len(window.nodes).bit_length() - 1, NO_PAIR, np.int32),
        next_in_bucket=np.empty(len(window.pairs), np.int32),
        starved=np.array([NOBODY]),
    )
    _enter_first_pairs(window, heap, texts, fresh, first_nodes)
    learned = run_to_the_end(partial(_learn, texts, turns), window, heap, 0, request)
    return learned, int(texts.starved[0])


@inline
def _heap_of(heap: Heap, texts: _Texts, language: int) -> Heap:
    entries, size = heap.entries[texts.heap_starts[language] :], texts.heap_sizes[language:]
    return Heap(entries, size, heap.tie_rule, heap.spellings, heap.spelling_offsets)


@inline
def _bucket(texts: _Texts, left: int, right: int) -> np.uint64:
    bucket: np.uint64 = mix(pair_key(left, right)) >> (leading_zeros(len(texts.buckets)) + 1)
    return bucket


@inline
def _enter(window: Window, heap: Heap, texts: _Texts, number: int, text: int) -> None:
    """Let a new pair be found from the other texts, and queue it if its language could pick it."""
    pair = window.pairs[unsigned(number)]
    bucket = _bucket(texts, pair.left, pair.right)
    texts.text_of[number], texts.next_in_bucket[number] = text, texts.buckets[bucket]
    texts.buckets[bucket] = number
    if text < len(texts.thresholds) and pair.total >= texts.thresholds[text]:
        sequential.enqueue(window, _heap_of(heap, texts, text), number)


@kernel
def _enter_first_pairs(
    window: Window, heap: Heap, texts: _Texts, fresh: int, first_nodes: Int64s
) -> None:
    sequential.give_postings(window, NO_PAIR + 1, fresh)
    text = signed(0)
    for number in range(NO_PAIR + 1, window.used[PAIRS]):
        if window.pairs[number].first != NOT_POSTED:
            while window.postings[window.pairs[number].first] >= first_nodes[text + 1]:
                text += 1
            _enter(window, heap, texts, number, text)


@inline
def _merge_in_its_text(window: Window, heap: Heap, texts: _Texts, number: int, symbol: int) -> None:
    text, first_new = signed(texts.text_of[number]), window.used[PAIRS]
    fresh = sequential.merge(window, number, symbol)
    for i in range(window.pairs[number].first, window.pairs[number].end):
        texts.lengths[text] -= window.nodes[unsigned(window.postings[i])].weight
    sequential.give_postings(window, first_new, fresh)
    for made in range(first_new, window.used[PAIRS]):
        if window.pairs[made].first != NOT_POSTED:
            _enter(window, heap, texts, made, text)


@inline
def _merge_everywhere(window: Window, heap: Heap, texts: _Texts, number: int, symbol: int) -> None:
    left, right = window.pairs[number].left, window.pairs[number].right
    other = signed(texts.buckets[_bucket(texts, left, right)])
    while other != NO_PAIR:
        if window.pairs[other].left == left and window.pairs[other].right == right:
            _merge_in_its_text(window, heap, texts, other, symbol)
        other = signed(texts.next_in_bucket[other])


@kernel
def _learn(
    texts: _Texts,
    turns: Turns,
    window: Window,
    heap: Heap,
    _fresh: int,
    first_symbol: int,
    merges: MutInt64s,
) -> int:
    """Fill `merges`, as `sequential.learn` does. The last texts are those that are measured."""
    measures = texts.lengths[len(texts.lengths) - len(texts.thresholds) :]
    while 4 * window.used[MERGES] < len(merges) and turns.size[0] < len(turns.log):
        language = whose_turn(turns, measures)
        if language == NOBODY:
            break
        own, threshold = _heap_of(heap, texts, language), texts.thresholds[language]
        number = NO_PAIR if turns.is_spent[language] else sequential.pop_best(window, own)
        if number == NO_PAIR or window.pairs[number].total < threshold:
            if threshold > texts.floor and not turns.is_spent[language]:
                texts.starved[0] = language
                break
            log_step(turns, ~language)
            continue
        symbol = first_symbol + window.used[MERGES]
        obstacle = sequential.accept(window, own, number, symbol, merges)
        if obstacle != DONE:
            return obstacle
        log_step(turns, language)
        _merge_everywhere(window, heap, texts, number, symbol)
    return DONE
