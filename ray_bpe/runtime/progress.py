"""A job's phase and progress: on standard error, in its status file, and as metrics."""

import contextlib
import datetime
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from ray_bpe.errors import PassingStorageError
from ray_bpe.logs import log, size_text
from ray_bpe.runtime.engines import job_id
from ray_bpe.runtime.trace import Record
from ray_bpe.storage import versioned
from ray_bpe.storage.background import BackgroundWriter
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import STATUS_FILE

VERSION = 1
_REPORT_SECONDS = 5.0
_FIRST_ROUND = 8  # about the merges of a first round


class Status(msgspec.Struct):
    phase: str  # planning, those of the work, publishing, and then done, stopped or failed
    done: int = 0
    total: int = 0
    unit: str | None = None
    updated: datetime.datetime | None = None
    message: str | None = None
    # These tell a poller which run it reads of. Old files lack them.
    run: str | None = None
    job: str | None = None  # Ray's id for a submitted job
    started: datetime.datetime | None = None

    def amounts(self) -> str:
        if self.unit == "bytes":
            return f"{size_text(self.done)} of {size_text(self.total)}"
        return f"{self.done:,} of {self.total:,} {self.unit}"


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC).replace(microsecond=0)


class Progress:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}  # by phase
        self._exporter: Callable[[Mapping[str, float]], None] | None = None
        self._folder: Location | None = None
        self._is_published = False
        self.run_id = os.urandom(8).hex()
        self._status = Status("planning", run=self.run_id, job=job_id(), started=now())
        self._began = self._reported = time.monotonic()
        self._done_at_first = 0
        self._bar: Any = None
        self.writer, self._phases = BackgroundWriter(), list[Record]()
        self._cpu_seconds = 0.0

    @contextlib.contextmanager
    def reporting_to(self, folder: Location | None) -> Iterator["Progress"]:
        """Keep the status in a folder from `publish` on, and say there how the run ends.

        An earlier run's status is replaced at once, so that it is not taken for this run's.
        """
        # A repository would keep every state of it.
        self._folder = None if folder and folder.is_repository else folder
        if self._folder and (self._folder / STATUS_FILE).exists():
            self.publish()
        try:
            yield self
        except BaseException as error:
            # Storage that has just failed would only delay the message.
            if not isinstance(error, PassingStorageError):
                phase = "failed" if isinstance(error, Exception) else "stopped"
                self.begin(phase, message=str(error) or None)
            raise
        else:
            self.begin("done")
        finally:
            self.writer.flush()

    @contextlib.contextmanager
    def exported(self, exporter: Callable[[Mapping[str, float]], None]) -> Iterator[None]:
        self._exporter = exporter
        try:
            yield
        finally:
            self.close()
            self._exporter = None

    def records(self) -> list[Record]:
        """Return one for each phase, with the CPU time of the driver's process."""
        self.close()
        return self._phases

    def publish(self) -> None:
        """Only this write is waited for. No work is held up yet."""
        self._is_published = True
        self._publish()
        self.writer.flush()

    def begin(self, phase: str, total: int = 0, done: int = 0, message: str | None = None) -> None:
        self.close()
        status = self._status
        status.phase, status.done, status.total, status.message = phase, done, total, message
        status.unit = ("tokens" if phase == "merging" else "bytes") if total else None
        self._done_at_first = done
        if total and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            from tqdm import tqdm

            layout = "{desc} {percentage:3.0f}%|{bar}|"
            self._bar = tqdm(desc=self._line(), total=total, initial=done, bar_format=layout)
        self._publish()

    def advance(self, more: int) -> None:
        self.update(self._status.done + more)

    def update(self, done: int) -> None:
        self._status.done = done = min(done, self._status.total)
        if self._bar is not None:
            self._bar.set_description_str(self._line(), refresh=False)
            self._bar.update(done - self._bar.n)
        if time.monotonic() - self._reported >= _REPORT_SECONDS and done < self._status.total:
            if self._bar is None:
                log.info("%s", self._line())
            self._publish()

    def close(self) -> None:
        """End the current phase."""
        phase, ended = self._status.phase, time.monotonic()
        if self._bar is not None:
            self._bar.close()
        elif self._status.done > self._done_at_first:
            log.info("%s", self._line())
        self._export()
        seconds, used = ended - self._began, time.process_time() - self._cpu_seconds
        self._phases.append(Record(phase, time.time() - seconds, seconds, {"cpu_seconds": used}))
        self._cpu_seconds += used
        self.seconds[phase] = round(self.seconds.get(phase, 0) + seconds, 3)
        self._bar, self._began, self._done_at_first = None, ended, self._status.done

    def _line(self) -> str:
        status, seconds = self._status, max(time.monotonic() - self._began, 1e-3)
        line = f"{status.phase.capitalize()}: {status.amounts()}"
        made, wanted = status.done - self._done_at_first, status.total - self._done_at_first
        if made <= 0:
            return line
        if status.unit == "bytes":
            line, fraction = f"{line}, {size_text(made / seconds)}/s", made / wanted
        else:
            # Rounds take about equal time, and each learns a multiple of those before it.
            line = f"{line}, {made / seconds:,.0f}/s"
            fraction = math.log1p(made / _FIRST_ROUND) / math.log1p(wanted / _FIRST_ROUND)
        left = datetime.timedelta(seconds=round(seconds / fraction - seconds))
        return f"{line}, {left} left" if made < wanted else line

    def _export(self) -> None:
        status = self._status
        if status.unit and self._exporter:
            name = f"{status.phase}_{status.unit}"
            self._exporter({f"{name}_done": status.done, f"{name}_target": status.total})

    def _publish(self) -> None:
        self._reported = time.monotonic()
        self._export()
        if self._folder and self._is_published:
            self._status.updated = now()
            data = versioned.dump("status", VERSION, self._status)
            self.writer.write(self._folder / STATUS_FILE, data, "The status is not up to date")
