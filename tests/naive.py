"""The textbook algorithm, written to be read. Everything fast is checked against it."""

from collections import Counter
from itertools import pairwise

import regex


def pretokens(text, pattern, specials=()):
    """Cut at special tokens, which are dropped, then split each piece with the pattern."""
    longest_first = sorted(specials, key=len, reverse=True)
    pieces = regex.split("|".join(map(regex.escape, longest_first)), text) if specials else [text]
    return [word for piece in pieces for word in regex.findall(pattern, piece)]


def count(documents, pattern, specials=()):
    return Counter(w.encode() for text in documents for w in pretokens(text, pattern, specials))


def replace(word, pair):
    merged = []
    for token in word:
        if merged and (merged[-1], token) == pair:
            merged[-1] += token
        else:
            merged.append(token)
    return merged


def train(
    inventory,
    wanted,
    tie_break="smallest_pair_id",
    alphabet=range(256),
    cap=None,
    floor=1,
    taken=(),
):
    """Merges as (left bytes, right bytes, count), for a mapping from bytes to counts."""
    ids = {bytes([byte]): i for i, byte in enumerate(alphabet)}
    words = [([bytes([byte]) for byte in word], n) for word, n in inventory.items()]
    merges = []
    while len(merges) < wanted:
        counts = Counter()
        for word, n in words:
            for left, right in pairwise(word):
                if (cap is None or len(left + right) <= cap) and left + right not in taken:
                    counts[left, right] += n
        top = max(counts.values(), default=0)
        if top < floor:
            break
        tied = [pair for pair, n in counts.items() if n == top]
        best = {
            "smallest_pair_id": min(tied, key=lambda pair: (ids[pair[0]], ids[pair[1]])),
            "largest_content": max(tied),
            "first_seen": tied[0],
        }[tie_break]
        ids[best[0] + best[1]] = len(ids)
        merges.append((*best, top))
        words = [(replace(word, best), n) for word, n in words]
    return merges


def encode(word, merges):
    """The tokens of one pretoken."""
    tokens = [bytes([byte]) for byte in word]
    for left, right, *_ in merges:
        tokens = replace(tokens, (left, right))
    return tokens
