"""This module finds what a run has stored about itself: its status, and its `run.json`."""

import datetime
from collections.abc import Mapping
from typing import Any

import msgspec

from ray_bpe.errors import MissingFileError
from ray_bpe.runtime.progress import STATUS_FILE, Status
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location

VERSION = 1
RUN_FILE = "run.json"


class RunRecord(msgspec.Struct):
    """The keys of `run.json` that we read back."""

    fingerprint: str  # of all that the tokenizer's files depend on
    complete: bool
    files: dict[str, str] = {}  # SHA-256 by name
    finished: datetime.datetime | None = None
    run: str | None = None


def default_checkpoint(output: Location) -> Location:
    """Counts hold strings of the corpus, so they go beside the tokenizer's folder, not in it."""
    return output.at(output.path.rstrip("/") + ".checkpoint")


def read_run(folder: Location) -> RunRecord:
    location = folder / RUN_FILE
    return versioned.parse("run", VERSION, location.read(), RunRecord, location)


def read_status(url: str, options: Mapping[str, Any]) -> Status:
    """`url` is a run's output or its checkpoint."""
    folder = Location.of(url, options)
    for location in (folder / STATUS_FILE, default_checkpoint(folder) / STATUS_FILE):
        if location.exists():
            return versioned.parse("status", VERSION, location.read(), Status, location)
    if (folder / RUN_FILE).exists():
        run = read_run(folder)
        return Status("done" if run.complete else "publishing", updated=run.finished, run=run.run)
    raise MissingFileError(f"no run is stored at {folder}: give its --output or --checkpoint URL")
