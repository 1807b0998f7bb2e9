"""Where a run keeps its checkpoint and status, and what `ray-bpe status` finds there."""

import contextlib
from collections.abc import Mapping
from typing import Any

from ray_bpe.errors import ConfigError, MissingFileError, StorageError
from ray_bpe.formats.folder import read_run
from ray_bpe.runtime.status import VERSION, Status, now
from ray_bpe.settings.specs import PruneSpec, TrainSpec
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import STATUS_FILE


def checkpoint_of(spec: TrainSpec | PruneSpec) -> Location | None:
    """Counts hold strings of the corpus, so they go neither in the output nor to a repository."""
    options = spec.output_storage_options
    output = Location.of(spec.output, options) if spec.output else None
    if spec.checkpoint:
        checkpoint = Location.of(spec.checkpoint, options)
        if output and f"{checkpoint}/".startswith(f"{str(output).rstrip('/')}/"):
            raise ConfigError(
                "the checkpoint holds strings of the corpus, so it must not be inside the "
                "tokenizer's folder: choose another --checkpoint"
            )
        return checkpoint
    if output is None or spec.no_checkpoint or output.is_repository:
        return None
    if not output.is_local and "/" not in output.path.rstrip("/"):
        raise ConfigError(
            f"the checkpoint goes beside the output, and {output} is a whole bucket: write to a "
            "folder in it, or pass --checkpoint"
        )
    return _beside(output)


def read_status(url: str, options: Mapping[str, Any]) -> Status:
    """`url` is a run's output, its checkpoint or its status folder."""
    folder = Location.of(url, options)
    status = _stored_in(folder) or _stored_in(_beside(folder))
    if status and status.last_phase == "planning":
        # That job may have been refused the folder, and must not hide a later run of its owner.
        with contextlib.suppress(StorageError):
            other = _stored_in(_beside(folder))
            if other and other.updated and status.updated and other.updated >= status.updated:
                status = other
    if status:
        if status.expires and status.expires < now():
            cause = "the run has long stopped writing its status, so it was probably killed"
            status.end("failed", f"{cause}: run it again to resume", retryable=True)
        return status
    if run := read_run(folder):
        return Status("done" if run.complete else "publishing", updated=run.finished, run=run.run)
    raise MissingFileError(f"no run is stored at {folder}: give its --output or --checkpoint URL")


def _stored_in(folder: Location) -> Status | None:
    file = folder / STATUS_FILE
    return versioned.parse("status", VERSION, file.read(), Status, file) if file.exists() else None


def _beside(output: Location) -> Location:
    return output.at(output.path.rstrip("/") + ".checkpoint")
