"""This module writes a tokenizer's folder, and recognises one that is there already."""

import hashlib
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ray_bpe.errors import ConfigError, FormatError, MissingFileError
from ray_bpe.formats.export import warn_of_left_out
from ray_bpe.jobs.goal import Goal
from ray_bpe.jobs.status import RUN_FILE, VERSION, RunRecord, read_run
from ray_bpe.runtime.pool import patiently
from ray_bpe.runtime.progress import now
from ray_bpe.storage import versioned
from ray_bpe.storage.lease import Lease
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Model

# What a run that was killed while it published leaves behind.
_HALF_WRITTEN = re.compile(r"\.\w[\w.]*\.[0-9a-f]{12}\.partial")


def own_files(output: Location, goal: Goal) -> str:
    """A regular expression for the URLs that runs publish there, at any size."""
    names = "|".join(map(re.escape, [*goal.file_names, RUN_FILE]))
    return rf"{re.escape(str(output / ''))}(?:\d+/)?(?:{names})"


def check_writable(folder: Location) -> None:
    """Fail now, not after hours of counting."""
    if (info := patiently(folder.info)) and info["type"] != "directory" and info.get("size"):
        raise ConfigError(f"{folder} is a file: give a folder to write to")
    probe = folder / f".probe-{os.urandom(6).hex()}"
    patiently(lambda: probe.write(b""))
    patiently(probe.delete)


def holds_result(folder: Location, goal: Goal, fingerprint: str) -> bool:
    """False if the folder is free, or holds a part of this result. Any other tokenizer raises."""
    present = {file.name for file in folder.children()} if folder.is_folder() else set()
    if present.isdisjoint([*goal.file_names, RUN_FILE]):
        return False
    try:
        run = read_run(folder)
    except versioned.NewerFormatError:
        raise
    except (MissingFileError, FormatError):
        run = None
    if run and run.fingerprint == fingerprint:
        intact = [
            _digest((folder / name).read()) == run.files[name] for name in present & {*run.files}
        ]
        if all(intact):
            return run.complete and len(intact) == len(run.files)
    raise ConfigError(
        f"{folder} holds another tokenizer, from other inputs or settings or edited since: "
        "pass --overwrite to replace it, or choose another --output"
    )


class Result(NamedTuple):
    goal: Goal
    model: Model
    fingerprint: str
    facts: Callable[[], dict[str, Any]]  # called at the end, for the rest of `run.json`


def publish(folder: Location, result: Result, overwrite: bool) -> None:
    """`run.json` goes first, to claim the folder, and last, to say that it is whole."""
    files, refused = result.goal.render(result.model)
    digests = {name: _digest(data) for name, data in files.items()}
    with Lease(folder).held() as lease:
        # A run that raced this one may have published since this one began.
        if not overwrite:
            holds_result(folder, result.goal, result.fingerprint)
        present = {file.name for file in folder.children()}
        for name in filter(_HALF_WRITTEN.fullmatch, present):
            (folder / name).delete()
        names = present.intersection(result.goal.file_names)
        if names != files.keys() or any((folder / name).read() != files[name] for name in names):
            _write_run(folder, RunRecord(result.fingerprint, complete=False))
            # An old tokenizer's files go first, so that a crash cannot leave a mix of old and new.
            for name in names:
                lease.check()
                (folder / name).delete()
            for name, data in files.items():
                lease.check()
                (folder / name).write(data)
        record = {"fingerprint": result.fingerprint, "complete": True, "finished": now()}
        lease.check()
        _write_run(folder, record | result.facts() | {"files": digests, "not_written": refused})
    warn_of_left_out(refused)


def _write_run(folder: Location, record: object) -> None:
    (folder / RUN_FILE).write(versioned.dump("run", VERSION, record))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
