"""A cluster's job server, through Ray's Jobs API."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from ray_bpe.errors import ClusterError, ClusterSetupError, ConfigError
from ray_bpe.runtime.connection import environment
from ray_bpe.storage.credentials import redact

STOPPING_SECONDS = 30  # for a job to write its status and end. Ray's default is 3
_CONNECT_SECONDS, _REPLY_SECONDS = 10, 120
# Ray would prefer either of these to the address that it is given.
_NO_OTHER_ADDRESS = dict.fromkeys(("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"))


class JobState(NamedTuple):
    """What Ray knows of a job."""

    state: str  # PENDING, RUNNING, SUCCEEDED, STOPPED or FAILED
    has_ended: bool
    exit_code: int | None
    cause: str
    could_not_install: bool
    metadata: Mapping[str, str]


class _Client(JobSubmissionClient):
    def _do_request(self, *args: Any, **options: Any) -> Any:
        """Ray's own requests wait for ever on a head that does not answer."""
        return super()._do_request(*args, **options, timeout=(_CONNECT_SECONDS, _REPLY_SECONDS))


class JobServer:
    def __init__(self, address: str) -> None:
        # Ray takes any other scheme for the name of a module to import.
        if not re.match("https?://[^/]", address) or redact(address) != address:
            raise ConfigError(
                f"the address {redact(address)!r} is not that of a Ray job server: write it as "
                "http://HEAD:8265, and put any token in RAY_AUTH_TOKEN"
            )
        self.address = address
        with (
            self._explained("no Ray job server answers", "start one, or check --address"),
            environment(_NO_OTHER_ADDRESS),
        ):
            self._client = _Client(address)

    def find(self, name: str) -> tuple[str, bool]:
        """Return the id of the living job of this name and True, or else the next id and False.

        Ids count up, as NAME-1 and NAME-2. Ray gives an id to one job only, so of two clients that
        both find no living job, just one can start it.
        """
        with self._explained("the jobs cannot be listed", "check the head, then submit again"):
            jobs = self._client.list_jobs()
        named = {
            int(match[1]): job
            for job in jobs
            if (match := re.fullmatch(rf"{name}-(\d+)", job.submission_id or ""))
        }
        living = [number for number, job in named.items() if not job.status.is_terminal()]
        return f"{name}-{min(living, default=max(named, default=0) + 1)}", bool(living)

    def start(
        self, id: str, command: str, package: Path, pip: Any, metadata: dict[str, str]
    ) -> bool:
        """Upload `package`, and run `command`. Return False if the id is taken.

        It is no `working_dir`, since each node deletes that before it unpacks its own, and so takes
        it from under the processes of other nodes on the same machine.
        """
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOPPING_SECONDS)}
        env = {"py_modules": [str(package)], "env_vars": variables, **({"pip": pip} if pip else {})}
        problem = "the job was not accepted", "check the head, then submit again"
        with self._explained(*problem), _without_narration():
            try:
                self._client.submit_job(
                    entrypoint=command, submission_id=id, runtime_env=env, metadata=metadata
                )
            except RuntimeError as error:
                if f"{id} already exists" in str(error):
                    return False
                raise
        return True

    def state(self, id: str) -> JobState:
        with self._watching(id):
            job = self._client.get_job_info(id)
        code = job.driver_exit_code
        return JobState(
            job.status.value,
            job.status.is_terminal(),
            code and (code if code > 0 else 128 - code),  # as a shell reports a signal
            _cause(job.message or ""),
            "RUNTIME_ENV" in str(job.error_type),
            job.metadata or {},
        )

    def log_of(self, id: str) -> str:
        with self._watching(id):
            return str(self._client.get_job_logs(id))

    def follow(self, id: str, take: Callable[[str], None]) -> None:
        """Pass on each line of the job's log, until the job ends or the connection does."""

        async def copy() -> None:
            begun = ""
            async for text in self._client.tail_job_logs(id):
                *lines, begun = (begun + text).split("\n")
                for line in lines:
                    take(line)

        with self._watching(id), _without_narration():
            asyncio.run(copy())

    def stop(self, id: str) -> None:
        with self._explained(f"could not stop the job {id}", "cancel it again", id):
            self._client.stop_job(id)

    def _watching(self, id: str) -> contextlib.AbstractContextManager[None]:
        remedy = "it may still be running, and the same settings attach to it"
        return self._explained(f"lost sight of the job {id}", remedy, id)

    @contextlib.contextmanager
    def _explained(self, problem: str, remedy: str, id: str = "") -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise ClusterSetupError(
                f"the token for {self.address} is missing or wrong: set RAY_AUTH_MODE=token and "
                "the cluster's RAY_AUTH_TOKEN, or RAY_AUTH_MODE=disabled if it has none"
            ) from None
        except (OSError, RuntimeError, ValueError, aiohttp.ClientError) as error:
            if id and "status code 404" in str(error):
                raise ConfigError(
                    f"{self.address} knows no job {id!r}: check the id, or submit again if the "
                    "cluster is new"
                ) from None
            cause = _cause(str(error))
            raise ClusterError(f"{problem} at {self.address} ({cause}): {remedy}") from None


@contextlib.contextmanager
def _without_narration() -> Iterator[None]:
    """Ray's modules set their own levels, and tell of each upload."""
    levels = {handler: handler.level for handler in logging.getLogger("ray").handlers}
    for handler in levels:
        handler.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)


def _cause(report: str) -> str:
    """One line of Ray's report, which may hold a traceback and all that pip printed."""
    lines = [line.strip() for line in report.strip().splitlines()] or ["no cause is given"]
    from_pip = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR: ")]
    return redact((from_pip or lines)[-1]).rstrip(".")[:300]
