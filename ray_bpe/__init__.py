"""An exact, distributed byte-pair-encoding trainer.

The names in `__all__` are the whole public interface. They load on first use, so that
`ray-bpe --help` does not wait for Numba or Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ray_bpe.api import load, train
    from ray_bpe.config import Config
    from ray_bpe.errors import RayBpeError
    from ray_bpe.library.model import BpeModel
    from ray_bpe.library.textbook import load_merges, save_merges, train_bpe
    from ray_bpe.library.trainer import BpeTrainer
    from ray_bpe.library.words import PreTokenizer, WordCounter
    from ray_bpe.tokenizer import Tokenizer

_HOMES = {
    "BpeModel": "library.model",
    "BpeTrainer": "library.trainer",
    "Config": "config",
    "PreTokenizer": "library.words",
    "RayBpeError": "errors",
    "Tokenizer": "tokenizer",
    "WordCounter": "library.words",
    "load": "api",
    "load_merges": "library.textbook",
    "save_merges": "library.textbook",
    "train": "api",
    "train_bpe": "library.textbook",
}

__all__ = [
    "BpeModel",
    "BpeTrainer",
    "Config",
    "PreTokenizer",
    "RayBpeError",
    "Tokenizer",
    "WordCounter",
    "load",
    "load_merges",
    "save_merges",
    "train",
    "train_bpe",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ray_bpe' has no attribute {name!r}")
    return getattr(import_module(f"ray_bpe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
