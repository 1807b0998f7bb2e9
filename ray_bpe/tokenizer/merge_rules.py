"""A model as the textbook sees it: rules in order, over the bytes as ids."""

import operator
from collections.abc import Mapping

from ray_bpe.errors import FormatError
from ray_bpe.limits import MAX_RECORD_BYTES, MAX_VOCAB_SIZE
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer.model import Merge, Model, byte_tokens

MergeRules = Mapping[tuple[int, int], int]  # (left id, right id) -> new id, earliest first
FIRST_MERGE_ID = 256


def rules_of(model: Model) -> dict[tuple[int, int], int]:
    return {(left, right): result for left, right, result, _ in model.merges}


def merges_of(rules: MergeRules) -> list[Merge]:
    try:
        index = operator.index
        return [Merge(index(a), index(b), index(result), 0) for (a, b), result in rules.items()]
    except (AttributeError, TypeError, ValueError):
        raise FormatError(
            "merge rules map two ids to a new id: write them like {(105, 115): 256}"
        ) from None


def model_of(rules: MergeRules, recipe: Recipe, end_token: str) -> Model:
    """The end token takes the id after the highest."""
    if not end_token:
        raise FormatError("the end token is empty: name one, such as <|endoftext|>")
    merges = merges_of(rules)
    spelled = dict(enumerate(byte_tokens("raw")))
    total_bytes = 0
    for left, right, result, _ in merges:
        rule = f"the rule ({left}, {right}) -> {result}"
        if left not in spelled or right not in spelled:
            raise FormatError(f"{rule} uses an id that no earlier rule makes: check the order")
        if result in spelled or not 0 <= result < MAX_VOCAB_SIZE:
            raise FormatError(
                f"{rule} cannot make that id: use a free one from 256 to {MAX_VOCAB_SIZE - 1}"
            )
        # Each rule can double a length, so a few dozen could ask for all memory.
        total_bytes += len(spelled[left]) + len(spelled[right])
        if total_bytes > MAX_RECORD_BYTES:
            raise FormatError(
                f"with {rule} the tokens pass {MAX_RECORD_BYTES >> 20} MiB: use fewer rules"
            )
        spelled[result] = spelled[left] + spelled[right]
    tokens = tuple(spelled.get(i, b"") for i in range(max(spelled) + 1))
    return Model(tokens, tuple(merges), {}, recipe).with_specials([end_token])
