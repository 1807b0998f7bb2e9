"""The errors that a user can act on.

Each message is one line: the cause, then the remedy.
"""

import difflib
from collections.abc import Iterable
from typing import Any, Self


class RayBpeError(Exception):
    """Base of the errors that the command line prints without a traceback."""


class ConfigError(RayBpeError, ValueError):
    """A setting or an argument is wrong."""


class InputError(RayBpeError, ValueError):
    """A corpus, a table of counts or a text cannot be read as asked."""


class FormatError(RayBpeError, ValueError):
    """A stored file is damaged or foreign, or a format cannot hold a model."""


class StorageError(RayBpeError, OSError):
    """Storage refused a request, or kept failing."""

    location: Any = None  # the `Location` that was not found, if one was not

    def at(self, location: Any) -> Self:
        self.location = location
        return self


class PassingStorageError(StorageError):
    """Storage kept failing in a way that may pass, such as throttling. A later try may succeed."""


class ChangedFileError(StorageError):
    """A file is no longer the version that was listed."""


class MissingFileError(StorageError, FileNotFoundError):
    """Nothing is stored at a URL."""


class ClusterError(RayBpeError, RuntimeError):
    """The cluster is unreachable, too small, or keeps losing workers."""


def did_you_mean(word: object, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(str(word).lower(), known, 1)
    close = close or [name for name in known if name.startswith(str(word))]
    return f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"
