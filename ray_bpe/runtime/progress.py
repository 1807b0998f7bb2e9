"""A job's phase and progress: in its log, in its status file, and as metrics."""

import contextlib
import datetime
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from ray_bpe import heartbeat
from ray_bpe.errors import ConfigError, PassingStorageError
from ray_bpe.logs import log
from ray_bpe.runtime.engines import job_id
from ray_bpe.runtime.phases import PhaseCosts, bottleneck
from ray_bpe.runtime.status import VERSION, Status, now
from ray_bpe.runtime.trace import Record, Recorder
from ray_bpe.storage import versioned
from ray_bpe.storage.background import BackgroundWriter
from ray_bpe.storage.credentials import redact
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import STATUS_FILE

_REPORT_SECONDS = 5.0
_REFRESH_SECONDS = 15.0  # when nothing finishes
_QUICK_PLAN_SECONDS = 3.0
_LIFETIME = datetime.timedelta(minutes=10)  # of a status. It outlasts an outage and a wrong clock
_SECONDS_FOR_FAILING_STORAGE = 2.0
_FIRST_ROUND = 8  # about the merges of a first round


class Progress:
    def __init__(self) -> None:
        self.run_id, self.writer = os.urandom(8).hex(), BackgroundWriter()
        self.status = Status("planning", run=self.run_id, job=job_id(), started=now())
        self._exporter: Callable[[Mapping[str, float]], None] | None = None
        self._folder: Location | None = None
        self._is_stored = self._is_own = False
        self._began = self._reported = time.monotonic()
        self._done_at_first = 0
        self._bar: Any = None
        self._recorder = Recorder(time.process_time, time.process_time())
        self._records: list[Record] = []
        self._phase, self._recorded = contextlib.ExitStack(), ""  # the open record, and its name
        self._lock = threading.RLock()  # of the status

    @contextlib.contextmanager
    def reporting(self, costs: Callable[[], dict[str, PhaseCosts]]) -> Iterator[None]:
        """Surround a whole run, and say how it ends."""
        token, ended = heartbeat.CURRENT.set(self._recorder.heartbeat), threading.Event()
        threading.Thread(target=self._refresh, args=[ended], name="ray_bpe", daemon=True).start()
        self.begin("planning")
        error = None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            ended.set()
            self._end(error, costs())
            heartbeat.CURRENT.reset(token)

    def keep_in(self, folder: Location, at_once: bool, is_own: bool) -> None:
        """Store the status from now on, or else once planning has passed or has taken a while.

        So a wrong setting leaves nothing behind. Another failure is stored if the folder `is_own`.
        An earlier run's status is always replaced at once, so that it is not taken for this run's.
        """
        if not folder.is_repository:  # which would keep every state of it
            self._folder, self._is_own = folder, is_own
            if at_once or (folder / STATUS_FILE).exists():
                self.store()

    def store(self) -> None:
        """Only this write is waited for. No work is held up yet."""
        if not self._is_stored:
            self._is_stored = True
            self._publish()
            self.writer.flush()

    @contextlib.contextmanager
    def exported(self, exporter: Callable[[Mapping[str, float]], None]) -> Iterator[None]:
        self._exporter = exporter
        try:
            yield
        finally:
            self._close_line()
            self._exporter = None

    def records(self) -> list[Record]:
        """Return those of the phases so far, with the CPU time of the driver's process."""
        self.record_as(self._recorded)
        self._records += self._recorder.take()
        return self._records

    def begin(self, phase: str, total: int = 0, done: int = 0) -> None:
        """Publishing keeps the amounts of the phase before."""
        self._close_line()
        with self._lock:
            status = self.status
            status.phase, status.rate, status.seconds_left = phase, None, None
            if phase != "publishing":
                status.done, status.total = done, total
                status.unit = ("tokens" if phase == "merging" else "bytes") if total else None
            self._began, self._done_at_first = time.monotonic(), status.done
        self.record_as(phase)
        if total and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            from tqdm import tqdm

            layout = "{desc} {percentage:3.0f}%|{bar}|"
            self._bar = tqdm(desc=self._line(), total=total, initial=done, bar_format=layout)
        self._publish()

    def advance(self, more: int) -> None:
        self.update(self.status.done + more)

    def update(self, done: int) -> None:
        self.status.done = done = min(done, self.status.total)
        if self._bar is not None:
            self._bar.set_description_str(self._line(), refresh=False)
            self._bar.update(done - self._bar.n)
        if time.monotonic() - self._reported >= _REPORT_SECONDS and done < self.status.total:
            self._publish(logging.INFO if self._bar is None else logging.DEBUG)

    def record_as(self, name: str) -> None:
        """Charge what follows to another name than the phase's."""
        self._phase.close()
        self._phase.enter_context(self._recorder.recording(name))
        self._recorded = name

    def _close_line(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self.status.done > self._done_at_first:
            log.info("%s", self._line())
        self._export()
        self._bar, self._done_at_first = None, self.status.done

    def _end(self, error: BaseException | None, phases: dict[str, PhaseCosts]) -> None:
        self._close_line()
        self._phase.close()
        with self._lock:
            self.status.phases, self.status.bottleneck = phases, bottleneck(phases)
            if error is None:
                self.status.end("done")
            else:
                phase = "failed" if isinstance(error, Exception) else "stopped"
                message = redact(str(error) or type(error).__name__)
                self.status.end(phase, message, getattr(error, "retryable", False))
                self._is_stored |= self._is_own and not isinstance(error, ConfigError)
        self._publish()
        # Storage that has just failed would only delay the message.
        is_failing = isinstance(error, PassingStorageError)
        self.writer.flush(_SECONDS_FOR_FAILING_STORAGE) if is_failing else self.writer.flush()

    def _line(self) -> str:
        """Bring the rate and the time left up to date, and describe the status."""
        with self._lock:
            status, seconds = self.status, max(time.monotonic() - self._began, 1e-3)
            made, wanted = status.done - self._done_at_first, status.total - self._done_at_first
            if made > 0:
                fraction = made / wanted
                if status.unit == "tokens":
                    # Rounds take about equal time, and each learns a multiple of those before it.
                    fraction = math.log1p(made / _FIRST_ROUND) / math.log1p(wanted / _FIRST_ROUND)
                status.rate = round(made / seconds, 1)
                status.seconds_left = round(seconds / fraction - seconds, 1)
            line = status.line()
        return line[0].upper() + line[1:]

    def _refresh(self, ended: threading.Event) -> None:
        while not ended.wait(1):
            with self._lock:
                due = _REFRESH_SECONDS if self._is_stored else _QUICK_PLAN_SECONDS
                if time.monotonic() - self._reported >= due and not ended.is_set():
                    self._is_stored = True
                    self._publish()

    def _export(self) -> None:
        status = self.status
        if status.unit and self._exporter:
            name = f"{status.phase}_{status.unit}"
            self._exporter({f"{name}_done": status.done, f"{name}_target": status.total})

    def _publish(self, level: int = logging.DEBUG) -> None:
        """The log's copy is what a client of a submitted job reads."""
        with self._lock:
            self._reported, status, line = time.monotonic(), self.status, self._line()
            status.updated = now()
            status.expires = None if status.phases else status.updated + _LIFETIME
            self._export()
            log.log(level, "%s", line, extra={"fields": {"status": msgspec.to_builtins(status)}})
            if self._folder and self._is_stored:
                # While it plans, the job itself will name a folder that cannot be written.
                is_checked = "planning" not in (status.phase, status.last_phase)
                consequence = "The status is not up to date" if is_checked else ""
                data = versioned.dump("status", VERSION, status)
                self.writer.write(self._folder / STATUS_FILE, data, consequence)
