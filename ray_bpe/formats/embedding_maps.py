"""The files that carry a language model's embeddings over to a changed vocabulary.

`new_tokens.json` says how the old tokenizer spells each token of an extension: a new embedding is
usually started from the mean of those. `id_map.json` links a pruned tokenizer's ids to the old.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap

import msgspec

from ray_bpe.formats.export import batches, joined
from ray_bpe.formats.vocabulary import spell
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.pieces import piece_of
from ray_bpe.storage import versioned
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.words import Words

NEW_TOKENS_FILE, ID_MAP_FILE = "new_tokens.json", "id_map.json"
VERSION = 1  # of each


def old_pieces(old: Model, model: Model, new: list[int]) -> Iterator[tuple[int, list[int]]]:
    """Yield each of the `new` ids with the ids that the old tokenizer spells its token with.

    A learned token lies within one pretoken, so the old merges apply to all its bytes at once. A
    special or added token is text, which the old tokenizer encodes as any other.
    """
    from ray_bpe.tokenizer.encoder import Encoder  # whose kernels a plain run need not compile

    apart, encoder = model.ids_apart(), Encoder(old, match_specials=False, warns=False)

    def encode_texts(texts: Strings) -> Words:
        if not old.recipe.sentencepiece:
            return encoder.encode_each(texts)
        # As whole texts they would each get a dummy space.
        return encoder.merge(Strings.of(t.replace("▁".encode(), b" ") for t in texts.to_list()))

    for some in batches(new):
        texts, learned = [i for i in some if i in apart], [i for i in some if i not in apart]
        old_ids: dict[int, list[int]] = {}
        for chosen, encode in (learned, encoder.merge), (texts, encode_texts):
            ids, offsets = encode(Strings.of(model.tokens[i] for i in chosen))
            spans = zip(chosen, pairwise(offsets), strict=True)
            old_ids |= {i: ids[start:end].tolist() for i, (start, end) in spans}
        yield from ((i, old_ids[i]) for i in some)


def same_tokens(old: Model, model: Model) -> dict[int, int]:
    """Map each id whose token the old tokenizer has too to its id there."""
    ordinary, named = old.ordinary_tokens(), old.named
    same = {i: ordinary[token] for token, i in model.ordinary_tokens().items() if token in ordinary}
    same |= {
        i: was for i, was in zip(model.byte_ids, old.byte_ids, strict=False) if min(i, was) >= 0
    }
    return same | {i: named[text] for text, i in model.named.items() if text in named}


def render_new_tokens(old: Model, model: Model) -> bytes:
    spelled = piece_of if old.recipe.sentencepiece else spell

    def row(i: int, old_ids: list[int]) -> bytes:
        name = model.tokens[i].decode() if i in apart else spelled(model.tokens[i])
        text = msgspec.json.encode({"id": i, "token": name, "old_ids": old_ids})
        return b",\n  " * (i > new[0]) + text

    new = [i for i in range(len(old.tokens), len(model.tokens)) if model.tokens[i]]
    apart, listed = model.ids_apart(), starmap(row, old_pieces(old, model, new))
    opening = versioned.dump("new_tokens", VERSION, {"old_vocab_size": len(old.tokens)})
    return joined([opening.removesuffix(b"\n}\n"), b',\n "tokens": [\n  '], listed, [b"\n ]\n}\n"])


def render_id_map(old_ids: Sequence[int], old_vocab_size: int) -> bytes:
    """`old_ids` is by new id, and picks rows of embeddings. Its inverse translates encoded text."""
    new_ids: list[int | None] = [None] * old_vocab_size
    for new, old in enumerate(old_ids):
        new_ids[old] = new
    return versioned.dump("id_map", VERSION, {"new_ids": new_ids, "old_ids": old_ids})
