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
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ray_bpe.evaluation.usage import Encoded, LoadedTokenizer, OwnTokenizer, Usage, Vocabulary
from ray_bpe.jit import Int32s, Int64s, MutInt32s, MutInt64s, kernel
from ray_bpe.kernels.bits import unsigned
from ray_bpe.kernels.strings import Strings
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.packed import PackedMerges, as_rows
from ray_bpe.tokenizer.scored import last_operands

_NONE = -1


class MergeTree(NamedTuple):
    """Which two tokens each token of a model is built from.

    The tree is also an `AnyTokenizer`, whose encoder gives every token that was formed.
    """

    model: Model
    operands: Int32s  # a row of two for each id, which has _NONE if no merge makes it

    @staticmethod
    def of(model: Model) -> "MergeTree":
        """Where several merges make one token, as in Llama 3's file, take the one that applies."""
        merges, operands = as_rows(model.merges), np.full((len(model.tokens), 2), _NONE, np.int32)
        made, first, makers = np.unique(merges[:, 2], return_index=True, return_counts=True)
        operands[made] = merges[first, :2]
        for i, pair in last_operands(model, made[makers > 1].tolist()).items():
            operands[i] = pair
        return MergeTree(model, operands)

    def fixed_ids(self) -> set[int]:
        """Return the ids that stay whatever the corpus, with all that they are built from."""
        model, ordinary = self.model, self.model.ordinary_tokens()
        fixed = {*model.named.values(), *(i for token, i in ordinary.items() if len(token) == 1)}
        fixed.update(ordinary[t] for t in map(str.encode, _mentioned(model)) if t in ordinary)
        if model.unknown_id is not None:
            fixed.add(model.unknown_id)
        fixed.update(model.ids_apart(), model.unused_ids)
        if model.recipe.sentencepiece and not model.byte_ids:  # they would become unknown
            fixed.update(model.characters().values())
        # Without a token that holds a missing byte, its text would lose that byte.
        if missing := b"".join(model.missing_bytes()):
            fixed.update(i for t, i in ordinary.items() if t.translate(None, missing) != t)
        unvisited = list(fixed)
        while unvisited:
            new = set(self.operands[unvisited.pop()].tolist()) - fixed - {_NONE}
            fixed |= new
            unvisited += new
        return fixed

    def leaves_to_remove(self, formed: Usage, most_tokens: int, min_documents: int) -> list[int]:
        """List ids in order of removal: those in too few documents, then any beyond the size."""
        is_removable = np.fromiter(map(bool, self.model.tokens), np.bool_)
        excess = np.count_nonzero(is_removable) - most_tokens
        is_removable[list(self.fixed_ids())] = False
        is_common, ids = formed.document_frequencies >= min_documents, np.flatnonzero(is_removable)
        order = ids[np.lexsort((-ids, formed.frequencies[ids], is_common[ids]))]
        places = np.full(len(is_removable), _NONE)  # by id, in that order
        places[order], first_common = np.arange(len(order)), np.count_nonzero(~is_common[ids])
        built_on = np.bincount(self.operands[self.operands != _NONE], minlength=len(places))
        leaves, removed = np.flatnonzero(built_on[order] == 0).tolist(), list[int]()
        uses = built_on.tolist()
        while leaves and (leaves[0] < first_common or len(removed) < excess):
            removed.append(order.item(heapq.heappop(leaves)))
            for operand in self.operands[removed[-1]].tolist():
                if operand != _NONE:
                    uses[operand] -= 1
                    if not uses[operand] and is_removable[operand]:
                        heapq.heappush(leaves, places.item(operand))
        return removed

    def vocabulary(self) -> Vocabulary:
        return OwnTokenizer(self.model).vocabulary()

    def start(self, cache_bytes: int) -> LoadedTokenizer:
        loaded = OwnTokenizer(self.model).start(cache_bytes)
        lengths = np.fromiter(map(len, self.model.tokens), np.int32)
        parts = np.where(lengths[self.operands] > 1, self.operands, _NONE).ravel()  # bytes stay

        def encode(texts: Strings, continues: bool = False) -> Encoded:
            encoded = loaded.encode(texts, continues)
            # A token is built from fewer longer tokens than it has bytes.
            ids = np.empty(lengths.take(encoded.ids).sum() + 1, np.int32)
            offsets = np.zeros_like(encoded.offsets)
            _list_formed(parts, encoded.ids, encoded.offsets, ids, offsets)
            return encoded._replace(ids=ids[: offsets[-1]], offsets=offsets)

        return loaded._replace(encode=encode)


@kernel
def _list_formed(
    parts: Int32s, ids: Int32s, bounds: Int64s, formed: MutInt32s, offsets: MutInt64s
) -> None:
    """List each document's ids, and then the parts of all that is listed."""
    count = visited = 0
    for document in range(1, len(bounds)):
        for id in ids[bounds[document - 1] : bounds[document]]:
            formed[count] = id
            count += 1
        while visited < count:
            for side in range(2):
                part = formed[unsigned(count)] = parts[
                    unsigned(2 * formed[unsigned(visited)] + side)
                ]
                count += part != _NONE
            visited += 1
        offsets[document] = count


def without(model: Model, removed: list[int]) -> tuple[Model, list[int]]:
    """Drop these ids and the unused ones, and close up the rest. Return each one's old id too."""
    stays = np.fromiter(map(bool, model.tokens), np.bool_)
    stays[removed] = False
    old_ids, new = np.flatnonzero(stays).tolist(), np.cumsum(stays) - 1

    def renumbered(ids: Mapping[str, int]) -> dict[str, int]:
        return {text: new.item(i) for text, i in ids.items()}

    merges = as_rows(model.merges)
    kept = merges[stays[merges[:, :3]].all(axis=1)]
    kept[:, :3] = new[kept[:, :3]]
    # Roles and templates name tokens by their text, so they need no change.
    pruned = replace(
        model,
        tokens=tuple(model.tokens[i] for i in old_ids),
        merges=PackedMerges(kept),
        specials=renumbered(model.specials),
        added=renumbered(model.added),
        unknown_id=None if model.unknown_id is None else new.item(model.unknown_id),
        byte_ids=tuple(i if i < 0 else new.item(i) for i in model.byte_ids),
        scores=tuple(model.all_scores()[old_ids].tolist()) if model.scores else (),
        unused_ids=tuple(map(new.item, model.unused_ids)),
    )
    return pruned, old_ids


def _mentioned(model: Model) -> list[str]:
    """List the tokens that the roles and settings name, which may be ordinary ones."""
    texts = list(model.roles.values())
    for setting in model.conventions.settings.values():
        if isinstance(setting, list | dict):
            texts += setting.values() if isinstance(setting, dict) else setting
    return texts
