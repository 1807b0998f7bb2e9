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
    from ray_bpe.tokenizer import Tokenizer

_HOMES = {
    "Config": "config",
    "RayBpeError": "errors",
    "Tokenizer": "tokenizer",
    "load": "api",
    "train": "api",
}

__all__ = [
    "Config",
    "RayBpeError",
    "Tokenizer",
    "load",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ray_bpe' has no attribute {name!r}")
    return getattr(import_module(f"ray_bpe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
