"""A run's status, as it is stored and shown."""

import datetime

import msgspec

from ray_bpe.logs import size_text
from ray_bpe.runtime.phases import PhaseCosts

VERSION = 1
FINAL_PHASES = ("done", "stopped", "failed")


class Status(msgspec.Struct):
    """Old files lack the fields from `run` on."""

    phase: str  # planning, those of the work, publishing, and then a final one
    done: int = 0
    total: int = 0
    unit: str | None = None
    updated: datetime.datetime | None = None
    message: str | None = None
    run: str | None = None
    job: str | None = None  # Ray's id for a submitted job
    started: datetime.datetime | None = None
    rate: float | None = None  # in units a second
    seconds_left: float | None = None  # of this phase
    expires: datetime.datetime | None = None  # a run that lives writes again long before then
    # These are set at the end.
    last_phase: str | None = None  # the one that was cut short
    retryable: bool | None = None
    phases: dict[str, PhaseCosts] | None = None
    bottleneck: str | None = None

    def end(self, phase: str, message: str | None = None, retryable: bool | None = None) -> None:
        """The amounts stay, as the progress that was reached."""
        self.last_phase = None if phase == "done" else self.phase
        self.phase, self.message, self.retryable = phase, message, retryable
        self.rate = self.seconds_left = self.expires = None

    def line(self) -> str:
        line = self.phase + (f" while {self.last_phase}" if self.last_phase else "")
        if self.unit == "bytes":
            line += f": {size_text(self.done)} of {size_text(self.total)}"
        elif self.unit:
            line += f": {self.done:,} of {self.total:,} {self.unit}"
        if self.rate:
            line += f", {size_text(self.rate) if self.unit == 'bytes' else f'{self.rate:,.0f}'}/s"
        if self.seconds_left is not None and self.done < self.total:
            line += f", {datetime.timedelta(seconds=round(self.seconds_left))} left"
        return line


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC).replace(microsecond=0)
