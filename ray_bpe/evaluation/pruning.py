"""Shrinking a vocabulary by removing leaves: tokens that are no merge's operand.

The rule is that of Purason and others (2025): remove the leaf with the lowest count, of equals the
highest id, add its count to both operands, and repeat. If a corpus encodes to `abc abc ab`:

    token   merge    uses   formed
    abc     ab + c   2      2
    ab      a + b    1      3

A token becomes a leaf when all that was built from it is gone, so its count is then the number of
times that encoding *formed* it, as a result or on the way to one. The workers count that directly,
which also gives a token's documents exactly: a sum would count a document of two leaves twice.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ray_bpe.evaluation.usage import Encoded, LoadedTokenizer, OwnTokenizer, Usage, Vocabulary
from ray_bpe.kernels.strings import Strings
from ray_bpe.tokenizer.model import Merge, Model, text_of
from ray_bpe.tokenizer.words import Alphabet, Words


class MergeTree(NamedTuple):
    """Which two tokens each token of a model is built from.

    The tree is also an `AnyTokenizer`, whose encoder gives every token that was formed.
    """

    model: Model
    operands: dict[int, tuple[int, int]]  # by id; a token that no merge makes has none

    @staticmethod
    def of(model: Model) -> "MergeTree":
        """Where several merges make one token, as in Llama 3's file, take the one that applies."""
        makers = defaultdict(list)
        for merge in model.merges:
            makers[merge.result].append(merge)
        several = [i for i, merges in makers.items() if len(merges) > 1]
        operands = {i: merges[0][:2] for i, merges in makers.items()}
        return MergeTree(model, operands | _last_operands(model, several))

    def fixed_ids(self) -> set[int]:
        """Return the ids that stay whatever the corpus, with all that they are built from."""
        model, ordinary = self.model, self.model.ordinary_tokens()
        fixed = {*model.named.values(), *(i for token, i in ordinary.items() if len(token) == 1)}
        fixed.update(ordinary[t] for t in map(str.encode, _mentioned(model)) if t in ordinary)
        if model.unknown_id is not None:
            fixed.add(model.unknown_id)
        # Without a token that holds a missing byte, its text would lose that byte.
        if missing := b"".join(model.missing_bytes()):
            fixed.update(i for t, i in ordinary.items() if t.translate(None, missing) != t)
        unvisited = list(fixed)
        while unvisited:
            new = set(self.operands.get(unvisited.pop(), ())) - fixed
            fixed |= new
            unvisited += new
        return fixed

    def leaves_to_remove(self, formed: Usage, most_tokens: int, min_documents: int) -> list[int]:
        """List ids in order of removal: those in too few documents, then any beyond the size."""
        counts, documents = formed.frequencies.tolist(), formed.document_frequencies.tolist()
        in_use = [i for i, token in enumerate(self.model.tokens) if token]
        removable = {*in_use} - self.fixed_ids()
        keys = {i: (documents[i] >= min_documents, counts[i], -i) for i in removable}
        built_on = Counter(operand for pair in self.operands.values() for operand in pair)
        leaves = sorted(key for i, key in keys.items() if not built_on[i])
        removed: list[int] = []
        while leaves and (not leaves[0][0] or len(in_use) - len(removed) > most_tokens):
            removed.append(-heapq.heappop(leaves)[-1])
            for operand in self.operands.get(removed[-1], ()):
                built_on[operand] -= 1
                if not built_on[operand] and operand in keys:
                    heapq.heappush(leaves, keys[operand])
        return removed

    def vocabulary(self) -> Vocabulary:
        return OwnTokenizer(self.model).vocabulary()

    def start(self, cache_bytes: int) -> LoadedTokenizer:
        loaded, formed = OwnTokenizer(self.model).start(cache_bytes), self._formed_on_the_way()

        def encode(texts: Strings) -> Encoded:
            encoded = loaded.encode(texts)
            ids, offsets = Words.from_strings(formed.take(encoded.ids))
            return encoded._replace(ids=ids, offsets=offsets[encoded.offsets])

        return loaded._replace(encode=encode)

    def _formed_on_the_way(self) -> Strings:
        """For each token, list its id and those of the tokens that it is built from, but bytes."""
        tokens = self.model.tokens
        formed = [np.int32(i).tobytes() for i in range(len(tokens))]
        for i in sorted(self.operands, key=lambda i: len(tokens[i])):
            formed[i] += b"".join(formed[j] for j in self.operands[i] if len(tokens[j]) > 1)
        return Strings.of(formed)


def without(model: Model, removed: Collection[int]) -> tuple[Model, list[int]]:
    """Drop these ids and the unused ones, and close up the rest. Return each one's old id too."""
    gone = set(removed)
    old_ids = [i for i, token in enumerate(model.tokens) if token and i not in gone]
    new = {old: i for i, old in enumerate(old_ids)}

    def renumbered(ids: Mapping[str, int]) -> dict[str, int]:
        return {text: new[i] for text, i in ids.items()}

    kept = (merge for merge in model.merges if gone.isdisjoint(merge[:3]))
    # Roles and templates name tokens by their text, so they need no change.
    pruned = replace(
        model,
        tokens=tuple(model.tokens[i] for i in old_ids),
        merges=tuple(Merge(new[a], new[b], new[result], count) for a, b, result, count in kept),
        specials=renumbered(model.specials),
        added=renumbered(model.added),
        unknown_id=None if model.unknown_id is None else new[model.unknown_id],
    )
    return pruned, old_ids


def _mentioned(model: Model) -> list[str]:
    """List the tokens that the roles and settings name, which may be ordinary ones."""
    texts = list(model.roles.values())
    for setting in model.conventions.settings.values():
        if isinstance(setting, list | dict):
            texts += setting.values() if isinstance(setting, dict) else setting
    return texts


def _last_operands(model: Model, ids: list[int]) -> dict[int, tuple[int, int]]:
    """Find the pair that ends the encoding of each token alone: it forms the same way anywhere."""
    ids = [i for i in ids if model.unit == "byte" or text_of(model.tokens[i])]
    if not ids:
        return {}
    alphabet = Alphabet.of(model.ordinary_tokens(), model.characters())
    symbols, offsets = alphabet.spell(Strings.of(model.tokens[i] for i in ids))
    ranks = {merge[:2]: rank for rank, merge in reversed(list(enumerate(model.merges)))}
    last = {}
    for i, (start, end) in zip(ids, pairwise(offsets.tolist()), strict=True):
        word = symbols[start:end].tolist()
        while len(word) > 2 and (
            next_merges := [(ranks[p], at) for at, p in enumerate(pairwise(word)) if p in ranks]
        ):
            rank, at = min(next_merges)
            word[at : at + 2] = [model.merges[rank].result]
        if len(word) == 2 and (word[0], word[1]) in ranks:
            last[i] = word[0], word[1]
    return last
