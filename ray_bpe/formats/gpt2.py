"""GPT-2's `vocab.json` and `merges.txt`, which hold no pattern and mark no token as special."""

import msgspec
import numpy as np

from ray_bpe.errors import FormatError
from ray_bpe.formats.added_tokens import numbered, with_entries
from ray_bpe.formats.dialects import check_matches_everything
from ray_bpe.formats.export import Export, joined
from ray_bpe.formats.found import Found, Given
from ray_bpe.formats.huggingface_config import read_config
from ray_bpe.formats.huggingface_folder import specials_of_class, with_template_of_class
from ray_bpe.formats.table import FORMATS
from ray_bpe.formats.vocabulary import (
    is_two_tokens,
    is_unused,
    spell,
    spelled_merges,
    spelled_tokens,
    unspell,
)
from ray_bpe.tokenizer.model import Model

VOCAB_NAME, MERGES_NAME = FORMATS["gpt2"].files
_HEADER = "#version"


def render(export: Export) -> dict[str, bytes]:
    lines = joined([f"{_HEADER}: 0.2\n".encode()], export.merge_lines())
    check_matches_everything(export.model.pattern)
    if export.model.whole_words:
        raise FormatError(
            "the model takes whole words before merging, which this format cannot say"
        )
    longer_tokens = np.count_nonzero(export.lengths > 1)
    if longer_tokens > np.count_nonzero(np.bincount(export.byte_merges[:, 2])):
        raise FormatError("a token comes from no merge, which in this format makes it special")
    if f"\n{_HEADER}".encode() in lines:
        raise FormatError(f"a merge begins with {_HEADER!r}, and readers would skip it as a header")
    return {VOCAB_NAME: joined(export.vocabulary, [b"\n"]), MERGES_NAME: lines}


def read(found: Found, given: Given) -> Model:
    """A token that is neither a byte nor a merge's result is special, unless a class decides."""
    vocabulary = msgspec.json.decode(found.text(), type=dict[str, int])
    merges, specials = found.merges_text(), {*(given.specials or ()), *given.special_ids}
    config = read_config(found.file)
    stated = numbered(config.entries(), vocabulary, found)
    specials.update(entry.content for entry in stated)
    lines = (line for line in merges.splitlines() if not line.startswith(_HEADER))
    pairs = list(filter(None, map(str.split, lines)))
    rules = spelled_merges(vocabulary, pairs)
    built = {*(spell(bytes([byte])) for byte in range(256)), *map("".join, pairs)}
    spare = {name: i for name, i in vocabulary.items() if not (name in built or is_unused(name))}
    special_ids = {s: i for s, i in spare.items() if s in specials or not is_two_tokens(s, built)}
    if unmade := [name for name in spare if name not in special_ids]:
        raise FormatError(
            f"no merge makes the token {unmade[0]!r}: name it with --special, or check that the "
            "merges file is whole"
        )
    if (usual := specials_of_class(found.file)) is not None:
        special_ids = {s: i for s, i in spare.items() if s in specials or s in usual}
    tokens = spelled_tokens(vocabulary, special_ids, unspell)
    model = with_entries(Model(tokens, rules, special_ids, given.recipe), stated)
    return config.applied_to(with_template_of_class(model, found.file))
