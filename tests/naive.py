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
    existing=(),
):
    """Merges as (left bytes, right bytes, count), for a mapping from bytes to counts."""
    ids = {bytes([byte]): i for i, byte in enumerate(alphabet)}
    words = [([bytes([byte]) for byte in word], n) for word, n in inventory.items()]
    merges = []
    while len(merges) < wanted:
        counts = Counter()
        for word, n in words:
            for left, right in pairwise(word):
                if (cap is None or len(left + right) <= cap) and left + right not in existing:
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


def pieces(text, pattern):
    """The matches of a pattern, and the text that it skips."""
    edges = {0, len(text), *(at for match in regex.finditer(pattern, text) for at in match.span())}
    return [text[start:end] for start, end in pairwise(sorted(edges))]


def pair_counts(words):
    counts = Counter()
    for word, n in words:
        for pair in pairwise(word):
            counts[pair] += n
    return counts


def superwords(sentences, earlier, wanted, max_words=4, tie_break="smallest_pair_id", cap=None):
    """The merges that follow `earlier`, for a mapping from sentences to counts."""
    tokens = [*(bytes([byte]) for byte in range(256)), *(a + b for a, b, *_ in earlier)]
    words = [(encode(sentence, earlier), n) for sentence, n in sentences.items()]

    def is_allowed(token):
        is_short = len([part for part in token.split(b" ") if part]) <= max_words
        return (
            is_short and b": " not in token and token not in tokens and len(token) <= (cap or 999)
        )

    merges = []
    while len(merges) < wanted:
        counts = {pair: n for pair, n in pair_counts(words).items() if is_allowed(b"".join(pair))}
        if not counts:
            break
        top = max(counts.values())
        tied = [pair for pair, n in counts.items() if n == top]
        best = min(tied, key=lambda pair: list(map(tokens.index, pair)))
        best = max(tied) if tie_break == "largest_content" else best
        tokens.append(b"".join(best))
        merges.append((*best, top))
        words = [(replace(word, best), n) for word, n in words]
    return merges


def parity(
    languages, wanted, parallel=(), ratios=(), after=0, window=0, floor=1, spell=bytes, cap=999
):
    """Return the merges, the language that picked each after the ordinary ones, and whether the
    quota had to give way. Texts are mappings from bytes to counts. Ties go by `spell`.
    """
    count = len(languages)
    texts = [[(encode(w, ()), n) for w, n in text.items()] for text in (*languages, *parallel)]

    def length(text):
        return sum(len(word) * n for word, n in texts[text])

    def compression(i):
        return -length(count + i) if parallel else first_lengths[i] / length(i) / ratios[i]

    def best_of(words):
        counts = pair_counts(words)
        pairs = [pair for pair, n in counts.items() if n >= floor and len(b"".join(pair)) <= cap]
        best = max(pairs, key=lambda pair: (counts[pair], *map(spell, pair)), default=None)
        return best and (*best, counts[best])

    def is_within_quota(i):
        return not window or steps[-window:].count(i) / window <= 2 / count

    first_lengths = list(map(length, range(count)))
    merges, picks, steps, spent, gave_way = [], [], [], set(), False
    while len(merges) < wanted and len(spent) < count:
        if len(merges) < after:
            if not (best := best_of([word for text in texts[:count] for word in text])):
                break
        else:
            live = sorted(set(range(count)) - spent, key=lambda i: (compression(i), i))
            allowed = [i for i in (*live, 0) if is_within_quota(i)]
            gave_way |= not allowed
            steps.append((allowed or live)[0])
            if not (best := best_of(texts[steps[-1]])):
                spent.add(steps[-1])
                continue
            picks.append(steps[-1])
        merges.append(best)
        texts = [[(replace(word, best[:2]), n) for word, n in text] for text in texts]
    return merges, picks, gave_way
