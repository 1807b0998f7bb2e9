"""The files that carry a language model's embeddings over to a changed vocabulary.

`new_tokens.json` says how the old tokenizer spells each token of an extension: a new embedding is
usually started from the mean of those. `id_map.json` links a pruned tokenizer's ids to the old.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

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


def render_new_tokens(old: Model, model: Model) -> bytes:
    """A learned token lies within one pretoken, so the old merges apply to all its bytes at once.

    A new special or added token is text, which the old tokenizer encodes as any other.
    """
    from ray_bpe.tokenizer.encoder import Encoder  # whose kernels a plain run need not compile

    apart, encoder = model.ids_apart(), Encoder(old, match_specials=False, warns=False)
    has_pieces = old.recipe.sentencepiece
    spelled = piece_of if has_pieces else spell

    def encode_texts(texts: Strings) -> Words:
        if not has_pieces:
            return encoder.encode_each(texts)
        # As whole texts they would each get a dummy space.
        return encoder.merge(Strings.of(t.replace("▁".encode(), b" ") for t in texts.to_list()))

    def rows(new: list[int]) -> Iterator[bytes]:
        texts, learned = [i for i in new if i in apart], [i for i in new if i not in apart]
        old_ids: dict[int, list[int]] = {}
        for chosen, encode in (learned, encoder.merge), (texts, encode_texts):
            ids, offsets = encode(Strings.of(model.tokens[i] for i in chosen))
            spans = zip(chosen, pairwise(offsets), strict=True)
            old_ids |= {i: ids[start:end].tolist() for i, (start, end) in spans}
        for i in new:
            name = model.tokens[i].decode() if i in apart else spelled(model.tokens[i])
            yield msgspec.json.encode({"id": i, "token": name, "old_ids": old_ids[i]})

    new = [i for i in range(len(old.tokens), len(model.tokens)) if model.tokens[i]]
    listed = (b",\n  " * (some[0] > new[0]) + b",\n  ".join(rows(some)) for some in batches(new))
    opening = versioned.dump("new_tokens", VERSION, {"old_vocab_size": len(old.tokens)})
    return joined([opening.removesuffix(b"\n}\n"), b',\n "tokens": [\n  '], listed, [b"\n ]\n}\n"])


def render_id_map(old_ids: Sequence[int], old_vocab_size: int) -> bytes:
    """`old_ids` is by new id, and picks rows of embeddings. Its inverse translates encoded text."""
    new_ids: list[int | None] = [None] * old_vocab_size
    for new, old in enumerate(old_ids):
        new_ids[old] = new
    return versioned.dump("id_map", VERSION, {"new_ids": new_ids, "old_ids": old_ids})
