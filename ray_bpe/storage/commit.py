"""The commit: how every result reaches its folder.

A result is whole, or visibly unfinished, since its record is voided first and written last. A rerun
finishes it. Of racing runs, one holds the lease, and the other then finds that run's result. All
names of the folder's kind belong to the result, so a file of an earlier one never stays beside it.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping

from ray_bpe.errors import ConfigError, StorageError
from ray_bpe.storage.drivers.hub import Hub
from ray_bpe.storage.lease import Leased, leased
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import Kind
from ray_bpe.storage.requests import side_by_side


class Output:
    """The folder for one result. A subclass knows its kind, and tells its own from another."""

    kind: Kind
    is_small = False  # whether it is written at once, and so suits a repository
    rival = ""  # the record of a kind that must lie elsewhere
    main_files: Collection[str] = ()  # readers would load these without the others

    def __init__(self, folder: Location, overwrite: bool) -> None:
        self.folder, self.overwrite = folder, overwrite

    def other_result(self) -> str | None:
        """Say what the folder holds, unless it is free or holds some of this very result."""
        return None

    def check(self) -> None:
        """Fail now, not after hours of work."""
        check_writable(self.folder, self.is_small)
        if self.rival and (self.folder / self.rival).exists():
            problem = "counts hold strings of the corpus, and must lie apart from a tokenizer"
            raise ConfigError(f"{self.folder} holds {self.rival}, but {problem}: change --output")
        self._refuse_other_result()

    def present(self, below: str = "") -> set[str]:
        """Return the paths of the files of this kind, from the folder on."""
        found = set()
        for child in (self.folder / below if below else self.folder).children():
            path = f"{below}/{child.name}".lstrip("/")
            if re.fullmatch(self.kind.files, path):
                found.add(path)
            elif re.fullmatch(self.kind.folders, path):
                found |= self.present(path)
        return found

    @contextlib.contextmanager
    def held(self) -> Iterator[Leased]:
        """Yield the folder to write through, which serves workers too."""
        with leased(self.folder, self.kind.files) as folder:
            self._refuse_other_result()  # a run that raced this one may have ended meanwhile
            yield folder

    def clear(self, folder: Leased, record: str, kept: Collection[str], claim: bytes = b"") -> None:
        """Void the record, or put a `claim` in its place, and then delete all that is not kept."""
        unwanted = self.present() - {record, *kept}
        (folder / record).write(claim) if claim else (folder / record).delete()
        for some in unwanted.intersection(self.main_files), unwanted.difference(self.main_files):
            list(side_by_side(lambda name: (folder / name).delete(), some))

    def commit(
        self,
        folder: Leased,
        files: Mapping[str, bytes],
        kept: Collection[str] = (),
        claim: bytes = b"",
    ) -> None:
        """Make the folder hold `files`, the last of which is the record, and the `kept` ones."""
        folder.revoke(self.kind.files)  # what lost workers have left
        *others, record = files
        present = self.present() - {record}
        if missing := {*kept} - present:
            raise StorageError(f"{folder / min(missing)} was deleted meanwhile: run again")
        if present != {*others, *kept} or any((folder / n).read() != files[n] for n in others):
            self.clear(folder, record, kept, claim)
            for name in others:
                (folder / name).write(files[name])
        (folder / record).write(files[record])

    def _refuse_other_result(self) -> None:
        if (other := self.other_result()) and not self.overwrite:
            raise ConfigError(
                f"{self.folder} holds {other}: pass --overwrite to replace what is there, or "
                "choose another folder"
            )


class OneFile(Output):
    """It replaces only a file of its own kind. A link stays, and what that leads to is written."""

    is_small = True

    def __init__(self, file: Location, mark: bytes) -> None:
        """Each file of the kind has the `mark` near its start."""
        if (info := file.info()) and info["type"] != "file":
            raise ConfigError(f"{file} is not a file: give a file's name to write to")
        if mark not in (file.start_if_present(1000) or mark):
            raise ConfigError(f"{file} is another kind of file, and would be lost: name a new one")
        self.file = file = file.at(file.real_url) if file.is_local else file
        super().__init__(file.parent, overwrite=True)
        self.kind = Kind(re.escape(file.name), "(?!)", ())

    def publish(self, data: bytes) -> None:
        with self.held() as folder:
            self.commit(folder, {self.file.name: data})


def check_writable(folder: Location, is_small: bool = False) -> None:
    if isinstance(hub := folder.driver, Hub) and hub.is_repository(folder.path):
        if not is_small:
            raise ConfigError(
                f"{folder} is a repository, which keeps each write for ever as a commit, and so "
                "takes only a tokenizer: put checkpoints, counts and shards on a disk or in S3"
            )
        folder.retrying("write", lambda: hub.head(folder.fs, folder.path))
    elif (info := folder.info()) and info["type"] != "directory" and info.get("size"):
        raise ConfigError(f"{folder} is a file: give a folder to write to")
    else:
        while folder.is_local and not folder.exists():  # the probe must leave no folder behind
            folder = folder.parent
        probe = folder / f".probe-{os.urandom(6).hex()}"
        probe.write(b"")
        probe.delete()
