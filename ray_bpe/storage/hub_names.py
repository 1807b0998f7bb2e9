"""Names as on the Hugging Face hub, such as `openai-community/gpt2`, in place of a path."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray_bpe.errors import ConfigError, MissingFileError, PassingStorageError, StorageError
from ray_bpe.logs import log
from ray_bpe.storage.location import Location, Url

_NAME = re.compile(r"(\w[\w-]*)/\w[\w.-]*", re.ASCII)
_FILE = re.compile(r".*\.(json|txt|model|tiktoken|gob)")


def path_or_hub(url: Url, options: Mapping[str, Any] | None = None) -> str:
    """Return the URL of a tokenizer or a model.

    What may be a mistyped path stays one: a file's name, or a name below a folder that is here.
    """
    name = _NAME.fullmatch(url) if isinstance(url, str) else None
    if not name or _FILE.fullmatch(name[0]) or Path(name[1]).is_dir():
        return os.fspath(url)
    try:
        if not Location.of(on_hub := f"hf://{url}", options).exists():
            raise MissingFileError("it is not there either, or is private: check the name")
    except (ConfigError, StorageError) as error:
        kind = PassingStorageError if error.retryable else MissingFileError
        raise kind(
            f"there is no path {url}, so it was taken for a Hugging Face name: {error}"
        ) from None
    log.info("There is no path %s, so it is read from the Hugging Face hub.", url)
    return on_hub


def tokenizer_at(url: Url, options: Mapping[str, Any] | None = None) -> Location:
    return Location.of(path_or_hub(url, options), options)
