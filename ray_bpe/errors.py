"""Errors that a user can act on. Each message is one line: the cause, then the remedy."""

from typing import Any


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


class MissingFileError(StorageError, FileNotFoundError):
    """Nothing is stored at a URL."""

    location: Any = None  # the `Location` that was asked for, if it was one


class ClusterError(RayBpeError, RuntimeError):
    """The cluster is unreachable, too small, or keeps losing workers."""
