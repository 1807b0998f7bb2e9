"""This module gathers `run.json`: what varies between runs, and so stays out of the tokenizer."""

import platform
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import msgspec

from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.store import Stored
from ray_bpe.settings.config import Config
from ray_bpe.storage.credentials import redact

_LIBRARIES = ("ray_bpe", "ray", "numpy", "pyarrow", "regex", "fsspec")


def totals_by_name(sources: Sequence[Stored]) -> dict[str, Totals]:
    """Stored counts from several places may share a name."""
    totals: dict[str, Totals] = {}
    for counted, _, _ in sources:
        totals[counted.name] = totals.get(counted.name, Totals()) + counted.totals
    return totals


def corpus_facts(totals: Mapping[str, Totals], multipliers: Mapping[str, int]) -> dict[str, Any]:
    weighted = sum(multipliers[name] * source.bytes for name, source in totals.items())
    return {
        "bytes": sum(source.bytes for source in totals.values()),
        "documents": sum(source.documents for source in totals.values()),
        "sources": {
            name: {
                "multiplier": multipliers[name],
                "share": round(multipliers[name] * source.bytes / weighted, 6),
                **msgspec.structs.asdict(source),
            }
            for name, source in totals.items()
        },
    }


def public_settings(config: Config) -> dict[str, Any]:
    """Storage options appear by name only, and URLs without their credentials."""
    hidden: dict[str, Any] = {
        key: dict.fromkeys(getattr(config, key), "***")
        for key in ("input_storage_options", "output_storage_options")
    }
    hidden["counts"] = list(map(str, config.counts))  # that of `texts` is a location
    settings = msgspec.to_builtins(msgspec.structs.replace(config, **hidden))
    return {key: _redacted(value) for key, value in settings.items()}


def versions() -> dict[str, str]:
    loaded = {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
    # Numba is imported only to compile.
    return {"python": platform.python_version(), "numba": metadata.version("numba"), **loaded}


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(inner) for inner in value]
    return redact(value) if isinstance(value, str) else value
