"""tiktoken's ranks: on each line, a token in Base64 and its id.

tiktoken has no merges. It takes a pretoken that spells a token whole; in any other it keeps joining
the two neighbours that spell the lowest id. Whatever surrounds a token, it forms by the same steps
as it does alone, so each token has at most one merge, and trying the tokens alone shows them all.
"""

import binascii
import heapq
from collections.abc import Collection, Mapping
from itertools import chain, count, pairwise

import numpy as np

from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.formats.added_tokens import UNNUMBERED, Entry, with_entries
from ray_bpe.formats.dialects import check_for_tiktoken
from ray_bpe.formats.export import Export, batches, joined
from ray_bpe.formats.found import Found, Given
from ray_bpe.formats.huggingface_config import Config, read_config
from ray_bpe.formats.table import FORMATS
from ray_bpe.formats.vocabulary import check_has_every_byte, tokens_by_id
from ray_bpe.jit import Int64s
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer.merge_table import MergeTable
from ray_bpe.tokenizer.model import END_OF_TEXT, Merge, Model
from ray_bpe.tokenizer.words import Alphabet

(FILE_NAME,) = FORMATS["tiktoken"].files
# OpenAI leaves one id free after the ranks of cl100k and of o200k, of which there are so many.
_FREE_BEFORE_END_OF_TEXT = (100_256, 199_998)


def render(export: Export) -> dict[str, bytes]:
    _check_merges(export)
    check_for_tiktoken(export.model.pattern)
    for short, long in pairwise(sorted(export.specials)):
        if long.startswith(short):
            raise FormatError(
                f"the special token {long!r} begins with {short!r}, and tiktoken may match either"
            )

    def lines(some: Int64s) -> bytes:
        ids = some.tolist()
        template = b"".join(map(binascii.b2a_base64, map(export.model.tokens.__getitem__, ids)))
        return template.replace(b"\n", b" %d\n") % tuple(ids)

    return {FILE_NAME: joined(map(lines, batches(np.flatnonzero(export.lengths))))}


def read(found: Found, given: Given) -> Model:
    """Special tokens without a stated id take those that are left out, in order, then the next."""
    is_makers = found.file.name.endswith(".model")  # as Llama and Kimi name theirs
    lines = enumerate(found.text().splitlines(), 1)
    ranks = [_entry(line, n) for n, line in lines if line.strip()]
    config = read_config(found.file) if is_makers else Config()
    listed = config.entries()
    stated = [entry for entry in listed if entry.id != UNNUMBERED]
    stated += (Entry(id=i, content=text) for text, i in given.special_ids.items())
    model = with_entries(model_of_ranks(ranks, given.recipe), stated)
    named, empty = model.named, {i for token, i in ranks if not token}
    specials = [text for text in dict.fromkeys(given.specials or ()) if text not in named]
    gaps = (i for i, token in enumerate(model.tokens) if not token and i not in empty)
    ids = dict(zip(specials, chain(gaps, count(len(model.tokens))), strict=False))
    if len(ranks) in _FREE_BEFORE_END_OF_TEXT and ids.get(END_OF_TEXT) == len(ranks):
        raise ConfigError(
            f"{found} looks like OpenAI's, whose special tokens do not follow the ranks directly: "
            f"give each one's id, as in --special-id '{END_OF_TEXT}={len(ranks) + 1}'"
        )
    model = with_entries(model, (Entry(id=i, content=text) for text, i in ids.items()))
    return config.applied_to(model.with_specials(entry.content for entry in listed))


def model_of_ranks(ranks: Collection[tuple[bytes, int]], recipe: Recipe) -> Model:
    """Recover the merges of a vocabulary that follows tiktoken's rule."""
    tokens = tokens_by_id(ranks)
    ids = {token: i for i, token in enumerate(tokens) if token}
    merges, whole_words = [], False
    for token, i in ids.items():
        if len(token) > 1:
            parts = _parts(token, ids)
            if len(parts) == 2 and parts[0] in ids and parts[1] in ids:
                merges.append(Merge(ids[parts[0]], ids[parts[1]], i, 0))
            else:
                whole_words = True
    model = Model(tuple(tokens), tuple(merges), {}, recipe, whole_words=whole_words)
    return check_has_every_byte(model)


def _check_merges(export: Export) -> None:
    merges = export.byte_merges
    if (np.diff(merges[:, 2]) < 0).any():
        raise FormatError("the merges are not in the order of their ids, which tiktoken follows")
    table, alphabet = MergeTable(merges), Alphabet.of(export.byte_ids, {})
    for tokens in map(export.tokens.take, batches(np.flatnonzero(export.lengths).astype(np.int32))):
        sizes = np.diff(table.apply(alphabet.spell(tokens)).offsets)
        # tiktoken would join two parts anywhere, and take more than two as a whole word.
        wrong = np.flatnonzero(sizes == 2 if export.model.whole_words else sizes > 1)
        if len(wrong):
            raise FormatError(
                f"the merges do not make {tokens.to_list()[wrong[0]]!r} one token, and tiktoken "
                "would"
            )


def _entry(line: str, number: int) -> tuple[bytes, int]:
    try:
        token, i = line.split()
        is_empty = token == "="  # as Whisper writes it
        return b"" if is_empty else binascii.a2b_base64(token, strict_mode=True), int(i)
    except ValueError:
        raise FormatError(
            f"line {number} is not a token in Base64 and an id: the file is damaged, or is no "
            "tiktoken file"
        ) from None


def _parts(token: bytes, ids: Mapping[bytes, int]) -> list[bytes]:
    """Join a token's bytes as tiktoken does, and stop short of the token itself."""
    size = len(token)
    end_of = {start: start + 1 for start in range(size)}  # the parts, in order
    start_of = {start + 1: start for start in range(size)}
    joins: list[tuple[int, int, int, int]] = []  # id, start, middle, end

    def offer(start: int, middle: int, end: int) -> None:
        if (i := ids.get(token[start:end])) is not None:
            heapq.heappush(joins, (i, start, middle, end))

    for start in range(size - 1):
        offer(start, start + 1, start + 2)
    while joins and len(end_of) > 2:
        _, start, middle, end = heapq.heappop(joins)
        if end_of.get(start) == middle and end_of.get(middle) == end:
            end_of[start], start_of[end] = end_of.pop(middle), start
            if start:
                offer(start_of[start], start, end)
            if end < size:
                offer(start, end, end_of[end])
    return [token[start:end] for start, end in end_of.items()]
