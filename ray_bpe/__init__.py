"""An exact, distributed byte-pair-encoding trainer.

The names in `__all__` are the whole public interface. They load on first use, so that
`ray-bpe --help` does not wait for Numba or Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from ray_bpe.api import count, evaluate, load, tokenize, train
    from ray_bpe.compat.model import BpeModel
    from ray_bpe.compat.textbook import load_merges, save_merges, train_bpe
    from ray_bpe.compat.trainer import BpeTrainer
    from ray_bpe.compat.words import PreTokenizer, WordCounter
    from ray_bpe.errors import RayBpeError
    from ray_bpe.settings.config import Config
    from ray_bpe.tokenizer.tokenizer import Tokenizer

_HOMES = {
    "BpeModel": "compat.model",
    "BpeTrainer": "compat.trainer",
    "Config": "settings.config",
    "PreTokenizer": "compat.words",
    "RayBpeError": "errors",
    "Tokenizer": "tokenizer.tokenizer",
    "WordCounter": "compat.words",
    "count": "api",
    "evaluate": "api",
    "load": "api",
    "load_merges": "compat.textbook",
    "save_merges": "compat.textbook",
    "tokenize": "api",
    "train": "api",
    "train_bpe": "compat.textbook",
}

__all__ = [
    "BpeModel",
    "BpeTrainer",
    "Config",
    "PreTokenizer",
    "RayBpeError",
    "Tokenizer",
    "WordCounter",
    "count",
    "evaluate",
    "load",
    "load_merges",
    "save_merges",
    "tokenize",
    "train",
    "train_bpe",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ray_bpe' has no attribute {name!r}")
    return getattr(import_module(f"ray_bpe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
