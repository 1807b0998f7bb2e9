"""This module says where the kernels of each job are, and has them compiled ahead of their use.

A kernel that is missing here still compiles when it is called, but later, and on every node.
`tests/jobs/test_kernel_plans.py` compares these plans with what runs really call.
"""

import importlib
from collections.abc import Iterable

from ray_bpe.corpus.files import File
from ray_bpe.jit.ahead import kernels_in, start_compiling
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.config import Config

_SEPARATING = ("kernels.strings", "kernels.utf8", "pretokenize.specials", "pretokenize.pieces")
_COUNTING = (*_SEPARATING, "corpus.reader", "kernels.tally", "pretokenize.counter", "counts")
_MERGING = ("bpe.core", "kernels.pair_table", "tokenizer.merge_table", "tokenizer.words")
_ENCODING = ("tokenizer", *_SEPARATING, "kernels.pair_table")


def prepare_to_count() -> None:
    _prepare(*_COUNTING)


def prepare_to_train(config: Config) -> None:
    _prepare(*_COUNTING, *_MERGING)
    if config.parity:
        _prepare("bpe.parity_window")
    if config.superwords_after:
        _prepare("bpe.superwords", *_ENCODING)


def prepare_to_tokenize() -> None:
    _prepare(*_ENCODING, "token_shards")


def prepare_to_evaluate() -> None:
    _prepare(*_ENCODING, "evaluation")


def prepare_to_scan(recipe: Recipe) -> None:
    has_masks = recipe.preset and PRESETS[recipe.preset].dialect
    _prepare("pretokenize.scanner" if has_masks else "pretokenize.compiler")
    if recipe.normalize:
        _prepare("pretokenize.normalizer")


def prepare_to_read(files: Iterable[File]) -> None:
    if any(file.format == "jsonl" for file in files):
        importlib.import_module("ray_bpe.corpus.jsonl")  # readers are imported only when needed
        _prepare("corpus")


def _prepare(*places: str) -> None:
    start_compiling(kernels_in(*places))
