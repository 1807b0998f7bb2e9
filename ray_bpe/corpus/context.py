"""What a format's reader is given: where its records come from, and how to read them."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ray_bpe import limits
from ray_bpe.corpus.files import File
from ray_bpe.corpus.partitions import partition_of
from ray_bpe.corpus.sniffing import POINTER_SIZES, refuse_pointer
from ray_bpe.corpus.splits import Segment
from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import InputError, RayBpeError
from ray_bpe.pretokenize.cuts import TextCuts
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.storage.streams import Stream, check_unchanged


@dataclass(frozen=True)
class ReadContext:
    """All that is needed to turn records into documents, even if no file holds them."""

    name: str  # of the file or the argument, for messages
    options: ReadOptions
    totals: Totals  # which the reader adds to
    record_limit: int | None  # in bytes, if memory allows less than MAX_RECORD_BYTES
    keep: tuple[str, ...]  # the fields for `Batch.kept`
    is_numbered: bool = field(default=False, kw_only=True)  # whether `Batch.rows` is wanted

    @property
    def limit(self) -> int:
        """The bytes of the longest record, or stretch of text with no cut, that may be held."""
        return min(self.record_limit or limits.MAX_RECORD_BYTES, limits.MAX_RECORD_BYTES)

    @property
    def partition(self) -> dict[str, str | None]:
        """The fields that a record has from its folders. They have met the filter already."""
        return {}

    def tolerate(self, problem: str, remedy: str) -> None:
        """Raise, unless the user chose to go on."""
        if self.options.on_invalid == "error":
            raise InputError(f"{problem}: {remedy}") from None
        self.totals.first_problem = self.totals.first_problem or problem

    def refuse(self, problem: str, remedy: str) -> NoReturn:
        """Raise for a record over the limit. `problem` stands between the name and the limit."""
        if self.limit < limits.MAX_RECORD_BYTES:
            remedy += ", or raise --worker-memory"
        raise InputError(
            f"{self.name}{problem} the limit of {self.limit / 2**20:.3g} MiB for a record: {remedy}"
        )


class Cursor:
    """How far into its stored file the batches of a segment have come."""

    tell: Callable[[], int] = int
    rows = 0  # so far, in a segment of JSON Lines or Arrow


@dataclass(frozen=True)
class SegmentContext(ReadContext):
    """The same for one segment of a file."""

    segment: Segment
    text_cuts: TextCuts  # for plain text
    cache: dict[File, Any] = field(default_factory=dict)  # for the reader's next segment
    cursor: Cursor = field(default_factory=Cursor)
    member: io.BufferedIOBase | None = None  # the content, if the file is in an archive
    copy: File | None = None  # of such a member, on disk, for a reader that must seek
    content: bytes | None = None  # of a small file, which was read ahead

    @property
    def file(self) -> File:
        return self.segment.file

    @property
    def partition(self) -> dict[str, str | None]:
        return partition_of(self.file.location)

    def open(self, end: int | None = None) -> Stream:
        """Open the listed version of the file. Use it in a `with` block, whose end checks that."""
        file = self.copy or self.file
        content = None if self.copy else self.content
        stream = Stream(file.location, file.size, end, file.stamp, content)
        self.follow(stream.tell)
        return stream

    def follow(self, tell: Callable[[], int]) -> None:
        if not (self.member or self.copy):
            self.cursor.tell = tell

    def tolerate(self, problem: str, remedy: str) -> None:
        """If the file was rewritten meanwhile, that is the error, and not its bytes."""
        if self.options.on_invalid == "error" and not self.member:
            check_unchanged(self.file.location, self.file.size, self.file.stamp)
        super().tolerate(problem, remedy)

    def tolerate_damage(self, error: Exception, state: str, place: str = "") -> None:
        """Do so for a library's error. Ours are `OSError`s too, but are no sign of damage."""
        for cause in (error, error.__context__):  # zipfile takes any `OSError` for damage
            if isinstance(cause, RayBpeError | MemoryError):
                raise cause
        if self.file.size in POINTER_SIZES and not self.member:
            with self.open() as stream:
                refuse_pointer(self.name, stream.read())
        remedy = "fetch it again, or pass --on-invalid skip to use what can be read"
        self.tolerate(f"{self.name} is {state} ({place}{str(error).strip()})", remedy)

    def place(self, offset: int) -> str:
        """Name an offset in the file's text."""
        as_stored = self.options.is_utf8 and not (self.file.compression or self.member)
        return f"byte {offset}{'' if as_stored else ' of its decoded text'}"
