"""Training on a window: its words are laid out for the sequential kernel, which is then run."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ray_bpe import limits
from ray_bpe.bpe.core import sequential
from ray_bpe.bpe.core.eligibility import ANY_SHAPE, spelling_hashes
from ray_bpe.bpe.core.heap import LARGEST_CONTENT, SHORTEST_TEXT, TIE_RULES, Heap
from ray_bpe.bpe.core.history import Request
from ray_bpe.bpe.core.ranking import Threshold
from ray_bpe.bpe.core.sequential import CLEARED, MERGES, PAIRS, SUSPECT, TOKEN_BYTES, Window
from ray_bpe.errors import ConfigError
from ray_bpe.jit import Int64s, MutInt64s
from ray_bpe.kernels.pages import zeroed
from ray_bpe.kernels.pair_table import PairTable, pair_keys
from ray_bpe.kernels.strings import Strings, with_room
from ray_bpe.tokenizer.words import Merges, Words

_PAIRS_AT_A_TIME = 1 << 14
_USUAL_REPEATS = 16  # of a pair in a window
_ONE_TEXT = np.empty(0, np.int64)


class Learned(NamedTuple):
    merges: Merges
    passed_over: Int64s  # the keys of the pairs that would have duplicated a token, or were vetoed


def learn_in_window(
    words: Words, counts: Int64s, request: Request, threshold: Threshold
) -> Learned:
    """Merge the best eligible pair, again and again, while the threshold admits it."""
    return run_to_the_end(sequential.learn, *laid_out(words, counts, request, threshold), request)


def run_to_the_end(
    learn: Callable[[Window, Heap, int, int, MutInt64s], int],
    window: Window,
    heap: Heap,
    fresh: int,
    request: Request,
) -> Learned:
    """Call a kernel like `sequential.learn`, and clear each obstacle that it stops at."""
    first_symbol, (data, offsets) = request.spellings.size, request.spellings
    merges = np.empty((len(window.lengths) - first_symbol, 4), np.int64)
    learned, passed_over, rules = list[bytes](), [], request.rules
    lefts, rights, totals = (window.pairs[field] for field in ("left", "right", "total"))

    @functools.cache
    def spelled(symbol: int) -> bytes:
        if symbol >= first_symbol:
            return learned[symbol - first_symbol]
        return data[offsets[symbol] : offsets[symbol + 1]].tobytes()

    while stop := learn(window, heap, fresh, first_symbol, merges.ravel()):
        fresh = 0
        if stop == sequential.NEEDS_SPELLING_ROOM:
            used = len(heap.spellings)
            heap = heap._replace(spellings=with_room(heap.spellings, used, used + 4096))
        elif stop == sequential.MAY_BE_REFUSED:
            for left, right in merges[len(learned) : window.used[MERGES], :2].tolist():
                learned.append(spelled(left) + spelled(right))
            suspect = window.used.item(SUSPECT)
            token = spelled(lefts.item(suspect)) + spelled(rights.item(suspect))
            if token in rules.existing_tokens or any(veto(token) for veto in rules.vetoes):
                totals[suspect] = 0  # and it can only fall
                passed_over.append(suspect)
            else:
                window.used[CLEARED] = suspect
        else:
            raise ConfigError(
                f"after {len(request.history.merges) + window.used[MERGES]:,} merges the tokens "
                f"would pass the limit of {limits.MAX_VOCAB_BYTES >> 20} MiB in all: set "
                "--max-token-length or --min-frequency, or ask for fewer tokens"
            )
    keys = pair_keys(lefts[passed_over], rights[passed_over])
    return Learned(merges[: window.used[MERGES]], keys)


def laid_out(
    words: Words,
    counts: Int64s,
    request: Request,
    threshold: Threshold,
    text_starts: Int64s = _ONE_TEXT,
) -> tuple[Window, Heap, int]:
    """Return also the number of fresh positions. At each node in `text_starts` a new text begins,
    whose pairs are counted apart from those before it.
    """
    size = len(words.symbols) + len(counts) + 1
    window, heap = _allocate(size, min(request.wanted, size), request, threshold)
    fresh = sequential.link(window, *words, counts)
    for first, end in pairwise([0, *np.searchsorted(window.fresh[:fresh], text_starts), fresh]):
        _count_text(window, int(first), int(end))
    return window, heap, fresh


def _count_text(window: Window, first: int, end: int) -> None:
    """Give numbers to the pairs at a range of the fresh positions, and count them."""
    numbers = PairTable((end - first) // _USUAL_REPEATS)
    for start in range(first, end, _PAIRS_AT_A_TIME):
        keys = np.empty(min(_PAIRS_AT_A_TIME, end - start), np.int64)
        sequential.list_keys(window, start, keys)
        sequential.count_numbered(window, start, numbers.number(keys), window.used[PAIRS])
    window.used[PAIRS] += numbers.size


def _allocate(
    size: int, wanted: int, request: Request, threshold: Threshold
) -> tuple[Window, Heap]:
    # Each merged occurrence removes a node and makes two pairs at most. Untouched pages are free.
    most_pairs = 3 * size + 1
    symbols, limit = request.spellings.size + wanted, request.history.word_limit
    pieces = request.history.piece_limit
    window = Window(
        nodes=zeroed(size, sequential.NODE),
        pairs=zeroed(most_pairs, sequential.PAIR),
        postings=zeroed(most_pairs, np.int32),
        fresh=zeroed(size, np.int32),
        pair_before=np.zeros(symbols, np.int32),
        pair_after=np.zeros(symbols, np.int32),
        lengths=np.pad(request.history.lengths, (0, wanted)),
        shapes=np.pad(limit.shapes, (0, wanted)) if limit else np.zeros(symbols, np.int64),
        pieces=np.pad(pieces.shapes, (0, wanted)) if pieces else np.empty(0, np.int64),
        heads=np.pad(pieces.heads, (0, wanted)) if pieces else np.empty(0, np.int64),
        hashes=spelling_hashes(request.spellings, wanted, request.rules.existing_tokens),
        used=sequential.first_counters(),
        threshold=threshold.count,
        last_tied=threshold.last_tied,
        max_token_length=request.history.max_token_length,
        largest_shape=limit.largest_shape if limit else ANY_SHAPE,
        largest_piece=pieces.largest_shape if pieces else ANY_SHAPE,
        has_vetoes=len(request.rules.vetoes),
        max_vocab_bytes=limits.MAX_VOCAB_BYTES,
    )
    window.used[TOKEN_BYTES] = request.spellings.total_bytes
    tie_rule = TIE_RULES[request.rules.tie_break]
    spellings = _spellings_to_compare(request, tie_rule)
    heap = Heap(
        entries=zeroed(3 * most_pairs, np.int64),
        size=np.zeros(1, np.int64),
        tie_rule=tie_rule,
        spellings=spellings.data.copy(),
        spelling_offsets=np.pad(spellings.offsets, (0, symbols - spellings.size)),
    )
    return window, heap


def _spellings_to_compare(request: Request, tie_rule: int) -> Strings:
    data, offsets = request.spellings
    if tie_rule == LARGEST_CONTENT:
        return Strings(np.frombuffer(request.rules.byte_ranks, np.uint8)[data], offsets)
    if tie_rule != SHORTEST_TEXT:
        return Strings.of([])
    # A lone byte beyond ASCII is no text, and never merges. SentencePiece's space is U+2581.
    data = data[: offsets[-1]].copy()
    lone = offsets[:-1][np.diff(offsets) == 1]
    data[lone] = np.minimum(data[lone], 0x7F)
    text = data.tobytes().decode().replace(" ", "▁").encode("utf-32-be")
    characters_before = np.append(0, np.cumsum(data & 0xC0 != 0x80))
    return Strings(np.frombuffer(text, np.uint8), 4 * characters_before[offsets])
