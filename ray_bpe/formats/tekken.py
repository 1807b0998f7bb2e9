"""Mistral's `tekken.json`, which is only read: tiktoken's ranks after a block of special tokens."""

from dataclasses import replace
from typing import Annotated

import msgspec

from ray_bpe.errors import FormatError
from ray_bpe.formats.added_tokens import Entry, with_entries
from ray_bpe.formats.found import Found, Given
from ray_bpe.formats.tiktoken import model_of_ranks
from ray_bpe.limits import MAX_VOCAB_SIZE
from ray_bpe.pretokenize.patterns import usual_spellings
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer.model import Conventions, Model, Template

# The earliest files list no special tokens, and mean these.
_FIRST_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}

_Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_VOCAB_SIZE)]


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: _Size
    default_num_special_tokens: _Size


class _Token(msgspec.Struct, gc=False):
    rank: _Size
    token_bytes: bytes


class _Special(msgspec.Struct):
    rank: _Size
    token_str: str


class _Document(msgspec.Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_Special] | None = None


def read(found: Found, given: Given) -> Model:
    """A token's id is its rank plus the number of special tokens. Ranks past the size are spare."""
    document = msgspec.json.decode(found.text(), type=_Document)
    size, first = document.config.default_vocab_size, document.config.default_num_special_tokens
    ranked = [(t.token_bytes, first + t.rank) for t in document.vocab if first + t.rank < size]
    if first + len(ranked) != size:
        raise FormatError(f"it has {first + len(ranked)} tokens, and says that it has {size}")
    model = model_of_ranks(ranked, Recipe(usual_spellings((document.config.pattern,))))

    names = dict(enumerate(_FIRST_SPECIALS))
    if document.special_tokens is not None:
        names = {special.rank: special.token_str for special in document.special_tokens}
    entries = (Entry(id=i, content=names.get(i, f"<SPECIAL_{i}>")) for i in range(first))
    model = with_entries(model, entries)
    roles = {role: token for role, token in _ROLES.items() if token in model.specials}
    template = Template.starting_with(roles["bos_token"]) if "bos_token" in roles else None
    return replace(model, conventions=Conventions(roles, template))
