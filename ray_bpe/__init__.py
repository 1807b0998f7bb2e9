"""An exact, distributed byte-pair-encoding trainer.

The names in `__all__` are the whole public interface. They load on first use, so that
`ray-bpe --help` does not wait for Numba or Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from ray_bpe.api import convert, count, evaluate, load, prune, status, submit, tokenize, train
    from ray_bpe.compat.model import BpeModel
    from ray_bpe.compat.textbook import load_merges, save_merges, train_bpe
    from ray_bpe.compat.trainer import BpeTrainer
    from ray_bpe.compat.words import PreTokenizer, WordCounter
    from ray_bpe.errors import RayBpeError
    from ray_bpe.jobs.submitted import Job
    from ray_bpe.settings.config import Config
    from ray_bpe.tokenizer.tokenizer import Tokenizer

_HOMES = {
    "api": (
        "convert",
        "count",
        "evaluate",
        "load",
        "prune",
        "status",
        "submit",
        "tokenize",
        "train",
    ),
    "jobs.submitted": ("Job",),
    "compat.model": ("BpeModel",),
    "compat.textbook": ("load_merges", "save_merges", "train_bpe"),
    "compat.trainer": ("BpeTrainer",),
    "compat.words": ("PreTokenizer", "WordCounter"),
    "errors": ("RayBpeError",),
    "settings.config": ("Config",),
    "tokenizer.tokenizer": ("Tokenizer",),
}

__all__ = [
    "BpeModel",
    "BpeTrainer",
    "Config",
    "Job",
    "PreTokenizer",
    "RayBpeError",
    "Tokenizer",
    "WordCounter",
    "convert",
    "count",
    "evaluate",
    "load",
    "load_merges",
    "prune",
    "save_merges",
    "status",
    "submit",
    "tokenize",
    "train",
    "train_bpe",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            import_module("ray_bpe.limits").check_platform()
            return getattr(import_module(f"ray_bpe.{home}"), name)
    raise AttributeError(f"module 'ray_bpe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
