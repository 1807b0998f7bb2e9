"""A tokenizer's folder as the result of a job.

`run.json` goes first, to claim the folder, and last, to say that it is whole. It holds what varies
between runs, which so stays out of the tokenizer's own files.
"""

import datetime
import hashlib
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, cast

import msgspec

from ray_bpe.errors import ConfigError, FormatError, PassingStorageError, StorageError
from ray_bpe.storage import versioned
from ray_bpe.storage.commit import Output
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import TOKENIZER

VERSION = 1
RUN_FILE = "run.json"


class RunRecord(msgspec.Struct):
    """The keys of `run.json` that we read back."""

    fingerprint: str  # of all that the tokenizer's files depend on
    complete: bool
    files: dict[str, str] = {}  # SHA-256 by name
    finished: datetime.datetime | None = None
    run: str | None = None


class TokenizerFiles(Output):
    kind, is_small, rival = TOKENIZER, True, "_counts.json"
    main_files = (
        "model.json",
        "tokenizer.json",
        "vocab.json",
        "tokenizer.tiktoken",
        "tokenizer.model",
    )


class TokenizerFolder(TokenizerFiles):
    def __init__(
        self, folder: Location, overwrite: bool, fingerprint: str, template: Location | None = None
    ) -> None:
        """`template` is the file that the chat template is read from, which stays if it is here."""
        super().__init__(folder, overwrite)
        self.fingerprint, name = fingerprint, "chat_template.jinja"
        self._spared = {name} if str(template) == str(folder / name) else set()

    def refuse_source(self, file: Location) -> None:
        """A run that fails as it writes would leave neither its source nor its result."""
        if file.parent.real_url == self.folder.real_url:
            raise ConfigError(f"{self.folder} holds the tokenizer to start from: change --output")

    def present(self, below: str = "") -> set[str]:
        return super().present(below) - self._spared

    def is_done(self) -> bool:
        """Say whether the folder holds this very result, whole, and may stay as it is."""
        run = None if self.overwrite or self.other_result() else read_run(self.folder)
        return bool(run and run.complete and self.present() >= run.files.keys())

    def other_result(self) -> str | None:
        if not (present := self.present()):
            return None
        run = read_run(self.folder)
        if run and run.fingerprint == self.fingerprint:
            names = present - {RUN_FILE} if run.complete else ()
            if all(digest((self.folder / name).read()) == run.files.get(name) for name in names):
                return None
        return "another tokenizer, from other inputs or settings or edited since"

    def summary(self, vocab_size: int) -> dict[str, Any]:
        return {
            "tokenizer": str(self.folder),
            "vocab_size": vocab_size,
            "fingerprint": self.fingerprint,
        }

    def publish(self, files: Mapping[str, bytes], about: Mapping[str, Any]) -> None:
        """`about` names the inputs and may quote them, so a repository does not get it."""
        digests = {name: digest(files[name]) for name in files}
        record = {"fingerprint": self.fingerprint, "complete": True, "files": digests}
        record |= {} if self.folder.is_repository else about
        whole = versioned.dump("run", VERSION, record)
        claim = versioned.dump("run", VERSION, RunRecord(self.fingerprint, complete=False))
        with self.held() as folder:
            self.commit(folder, ChainMap({RUN_FILE: whole}, cast(Any, files)), claim=claim)


def read_run(folder: Location) -> RunRecord | None:
    return versioned.read_if_sound(folder / RUN_FILE, "run", VERSION, RunRecord)


def refuse_unfinished(folder: Location) -> None:
    """A store may refuse to say whether there is a record, as it may for a stranger's tokenizer."""
    try:
        run = read_run(folder)
    except PassingStorageError:
        raise
    except (StorageError, FormatError):
        return
    if run and not run.complete:
        raise FormatError(f"{folder} is only half written: run the command that writes it again")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
