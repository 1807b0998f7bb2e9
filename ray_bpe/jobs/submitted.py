"""A job on a cluster, as its client sees it.

All that the client learns comes through Ray's job server, so it needs none of the cluster's
credentials. The job logs events, among them each status, and prints its `--json` object last.
"""

import contextlib
import json
import logging
import math
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ray_bpe import errors
from ray_bpe.errors import ClusterError, ClusterSetupError, ConfigError, RayBpeError, StoppedError
from ray_bpe.jobs.job_package import check_portable, entrypoint, name_of, pack, pip_settings
from ray_bpe.logs import as_text, json_object, log, log_record, record_of
from ray_bpe.runtime.status import FINAL_PHASES, Status
from ray_bpe.runtime.submission import STOPPING_SECONDS, JobServer, JobState
from ray_bpe.settings.specs import Spec

_POLL_SECONDS = 0.5
_OUT_OF_SIGHT_SECONDS = 60.0  # that a wait outlasts
_OPTIONS_KEY = "ray_bpe_output_storage_options"  # they hold no secret, but names of variables


class Job:
    """A submitted job. Any process can find it again, by the cluster's address and its id."""

    def __init__(self, address: str, id: str) -> None:
        if not id:  # Ray would answer with a list of all jobs
            raise ConfigError("the job's id is empty: give the one that `submit` returned")
        self.address, self.id, self._server = address, id, JobServer(address)
        self._server.state(id)

    def status(self) -> dict[str, Any]:
        """Return what `ray-bpe status --json` prints. Before its run begins, it is `pending`."""
        status: dict[str, Any] = msgspec.to_builtins(self._status())
        return status

    def logs(self) -> str:
        """Return the log so far, as text."""
        records = _records(self._server.log_of(self.id).split("\n"))
        return "".join(
            f"{as_text(record)}\n" for record in records if record.levelno > logging.DEBUG
        )

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Return the last status, however the job ends. A `TimeoutError` leaves it running."""
        if not self._ends_within(math.inf if timeout is None else timeout):
            raise TimeoutError(f"the job {self.id} has not ended after {timeout:g} s")
        return self.status()

    def cancel(self) -> None:
        """Stop the job and wait for that, unless it has ended. The same settings resume it."""
        self._server.stop(self.id)
        if not self._ends_within(2 * STOPPING_SECONDS):
            log.info("The job %s will stop once its nodes have installed what it needs.", self.id)

    def result(self, *, storage_options: Mapping[str, Any] | None = None) -> Any:
        """Wait, and return what the local function would, or raise the job's own error.

        A tokenizer is read from the output, by default with the job's `output_storage_options`.
        """
        from ray_bpe.jobs.commands import result_of

        summary = self._summary()
        if storage_options is None:
            storage_options = json.loads(self._server.state(self.id).metadata[_OPTIONS_KEY])
        return result_of(summary, storage_options)

    def __reduce__(self) -> tuple[type["Job"], tuple[str, str]]:
        return Job, (self.address, self.id)

    def __repr__(self) -> str:
        return f"Job({self.address!r}, {self.id!r})"

    def _ends_within(self, seconds: float) -> bool:
        began = seen = time.monotonic()
        while True:
            try:
                if self._server.state(self.id).has_ended:
                    return True
                seen = time.monotonic()
            except ClusterError as error:
                if not error.retryable or time.monotonic() - seen > _OUT_OF_SIGHT_SECONDS:
                    raise
            if (left := began + seconds - time.monotonic()) <= 0:
                return False
            time.sleep(min(_POLL_SECONDS, left))

    def _status(self) -> Status:
        """Ray decides whether it has ended, since a job may be killed, or never start."""
        state, lines = self._server.state(self.id), self._server.log_of(self.id).split("\n")
        fields = (getattr(record, "fields", {}) for record in _records(lines[::-1]))
        latest = next((each["status"] for each in fields if "status" in each), None)
        status = msgspec.convert(latest or {"phase": "pending", "job": self.id}, Status)
        if state.has_ended and status.phase not in FINAL_PHASES:
            if error := self._error(state, _printed(lines)):
                phase = "stopped" if isinstance(error, StoppedError) else "failed"
                status.end(phase, str(error), error.retryable)
            else:
                status.end("done")
        return status

    def _summary(self) -> dict[str, Any]:
        self._ends_within(math.inf)
        printed = _printed(self._server.log_of(self.id).split("\n"))
        if printed and "error" not in printed:  # even if a cancel came too late
            return printed
        raise self._error(self._server.state(self.id), printed) or ConfigError(
            f"the job {self.id} printed no result, so it was not submitted by ray-bpe"
        )

    def _error(self, job: JobState, printed: dict[str, Any] | None) -> RayBpeError | None:
        if job.state == "SUCCEEDED":
            return None
        if job.state == "STOPPED":
            return StoppedError(f"the job {self.id} was stopped: the same settings resume it")
        if printed and "error" in printed and printed["error"]["exit_code"] < 128:
            return errors.from_json(printed["error"])
        if job.could_not_install:
            return ClusterSetupError(
                f"Ray could not set up the job {self.id} ({job.cause}): nodes with no package "
                "index need --wheels or --no-install"
            )
        if 0 < (job.exit_code or 0) < 128:
            return ClusterSetupError(
                f"the job {self.id} could not run ({job.cause}): see its log, and check what the "
                "nodes have installed"
            )
        cause = f"signal {job.exit_code - 128}" if job.exit_code else job.cause
        return ClusterError(
            f"the driver of the job {self.id} was lost ({cause}): check the head's memory, and "
            "submit it again to resume"
        )


class Submission:
    """A job that is sent, or found alive. It is named first, so that a Ctrl-C can stop it."""

    def __init__(self, spec: Spec, address: str, no_install: bool, wheels: Path | None) -> None:
        if no_install and wheels:
            raise ConfigError("both --no-install and --wheels are given: keep one")
        spec.require(*spec.required, *spec.required_of_commands)
        check_portable(spec)
        self._spec, self._pip = spec, None if no_install else pip_settings(spec, wheels)
        self._server = JobServer(address)
        self.id, self.is_attached = self._server.find(name_of(spec))

    def send(self) -> Job:
        spec, server = self._spec, self._server
        if not self.is_attached:
            log.info("Submitting the job %s to %s.", self.id, server.address)
            with tempfile.TemporaryDirectory(prefix="ray_bpe-") as folder:
                package = pack(spec, Path(folder))
                about = {_OPTIONS_KEY: json.dumps(spec.output_storage_options)}
                sent = server.start(self.id, entrypoint(spec), package, self._pip, about)
            self.is_attached = not sent
        if self.is_attached:
            log.info("Attaching to the job %s, which has the same settings.", self.id)
        elif self._pip:
            log.info("Each node first installs the dependencies that it lacks.")
        return Job(server.address, self.id)

    def follow(self, job: Job) -> dict[str, Any]:
        """Log the job's log, and return what it printed, or raise its error."""

        def log_line(line: str) -> None:
            for record in _records([line]):
                if record.levelno < logging.ERROR:
                    log_record(record)

        try:
            self._server.follow(self.id, log_line)
        except ClusterError:
            log.info("The log of the job %s was cut off. Waiting for its end.", self.id)
        return job._summary()

    @contextlib.contextmanager
    def stopped_if_interrupted(self) -> Iterator[None]:
        """A job that another client has started may be awaited there, and goes on."""
        try:
            yield
        except Exception:
            raise
        except BaseException:
            address = self._server.address
            if self.is_attached:
                log.info(
                    "The job goes on. To stop it: ray-bpe cancel --address %s %s", address, self.id
                )
            else:
                log.info("Stopping the job %s.", self.id)
                with contextlib.suppress(ConfigError):  # it has not reached the cluster
                    Job(address, self.id).cancel()
            raise


def _records(lines: list[str]) -> Iterator[logging.LogRecord]:
    return (record_of(line) for line in lines if line.strip() and not _printed([line]))


def _printed(lines: list[str]) -> dict[str, Any] | None:
    """Return the object of `--json`. All else in the log is an event, or text of Ray's."""
    found = (json_object(line) for line in reversed(lines) if not line.startswith('{"time": '))
    return next(filter(None, found), None)
