"""The errors that a user can act on.

Each message is one line: the cause, then the remedy.
"""

import difflib
from collections.abc import Iterable
from typing import Any, Self

RETRYABLE = 75  # EX_TEMPFAIL, as in <sysexits.h>


class RayBpeError(Exception):
    """Base of the errors that the command line prints without a traceback."""

    exit_code = 1

    @property
    def retryable(self) -> bool:
        """Whether the same command may succeed later, with nothing mended."""
        return self.exit_code == RETRYABLE


class ConfigError(RayBpeError, ValueError):
    """A setting or an argument is wrong."""

    exit_code = 2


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

    exit_code = RETRYABLE


class ChangedFileError(StorageError):
    """A file is no longer the version that was listed."""

    exit_code = RETRYABLE


class MissingFileError(StorageError, FileNotFoundError):
    """Nothing is stored at a URL."""


class ClusterError(RayBpeError, RuntimeError):
    """The cluster is unreachable, too small, or keeps losing workers."""

    exit_code = RETRYABLE


class ClusterSetupError(ClusterError):
    """The cluster cannot run this job until someone changes a token, a version or an address."""

    exit_code = 1


class StoppedError(RayBpeError):
    """A submitted job was cancelled."""


def did_you_mean(word: object, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(str(word).lower(), known, 1)
    close = close or [name for name in known if name.startswith(str(word))]
    return f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"


def as_json(error: BaseException, message: str, exit_code: int) -> dict[str, Any]:
    """Return what `--json` prints of a failure. Its type is a class of this file, if one fits."""
    ours = (kind for kind in type(error).__mro__ if kind.__module__ == __name__)
    name, retryable = next(ours, type(error)).__name__, exit_code == RETRYABLE
    return {"type": name, "message": message, "exit_code": exit_code, "retryable": retryable}


def from_json(failure: dict[str, Any]) -> RayBpeError:
    kind = globals().get(failure["type"])
    is_ours = isinstance(kind, type) and issubclass(kind, RayBpeError)
    error: RayBpeError = (kind if kind and is_ours else RayBpeError)(failure["message"])
    error.exit_code = failure["exit_code"]
    return error
