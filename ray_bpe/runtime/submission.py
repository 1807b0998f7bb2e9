"""A command as a job, through a cluster's Ray Jobs API."""

import asyncio
import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from ray_bpe.errors import ClusterError, ConfigError
from ray_bpe.logs import log
from ray_bpe.storage.credentials import redact

_CONNECT_SECONDS, _REPLY_SECONDS = 10, 120


class _Client(JobSubmissionClient):
    def _do_request(self, *args: Any, **options: Any) -> Any:
        """Ray's own requests wait for ever on a head that does not answer."""
        return super()._do_request(*args, **options, timeout=(_CONNECT_SECONDS, _REPLY_SECONDS))


class SubmittedJob:
    """Named before it is sent, so that one interrupted on its way can still be stopped."""

    def __init__(self, address: str) -> None:
        # Ray takes any other scheme for the name of a module to import.
        if not re.match("https?://[^/]", address) or redact(address) != address:
            raise ConfigError(
                f"the address {redact(address)!r} is not that of a Ray job server: write it as "
                "http://HEAD:8265, and put any token in RAY_AUTH_TOKEN"
            )
        self.id, self._address = f"ray-bpe-{os.urandom(6).hex()}", address
        # Ray would prefer either of these to the address that it is given.
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(name, None)
        # Ray's modules set their own levels, and narrate each upload.
        for handler in logging.getLogger("ray").handlers:
            handler.setLevel(logging.WARNING)
        with self._explained("no Ray job server answers", "start one, or check --address"):
            self._client = _Client(address)

    def start(self, command: str, folder: Path, pip: dict[str, Any] | None) -> None:
        """Upload `folder`, and run `command` in it."""
        log.info("Submitting the job %s to %s.", self.id, self._address)
        env = {"working_dir": str(folder), **({"pip": pip} if pip else {})}
        with self._explained("the job was not accepted", "check the head, then submit again"):
            self._client.submit_job(entrypoint=command, submission_id=self.id, runtime_env=env)
        if pip:
            log.info("Each node first installs the dependencies that it lacks.")

    def follow(self) -> int:
        """Copy the job's log to standard error until it ends, and return its exit code."""
        remedy = f"it may still be running, so see `{self._command('logs --follow')}`"
        with self._explained(f"lost sight of the job {self.id}", remedy):
            asyncio.run(self._copy_log())
            job = self._client.get_job_info(self.id)
            if not job.status.is_terminal():
                raise ConnectionError("its log was cut off")
        if job.status == JobStatus.SUCCEEDED:
            return 0
        if job.status == JobStatus.STOPPED:
            raise ClusterError(f"the job {self.id} was stopped: the same command resumes it")
        if code := job.driver_exit_code:
            code = code if code > 0 else 128 - code  # as a shell reports a signal
            log.info("The job %s failed with exit code %d.", self.id, code)
            return code
        raise ClusterError(
            f"Ray could not run the job ({_cause(job.message or '')}): see "
            f"`{self._command('status')}`; nodes with no package index need --wheels or "
            "--no-install"
        )

    @contextlib.contextmanager
    def stopped_if_interrupted(self) -> Iterator[None]:
        """Otherwise the same command again would put a second job to work on the same output."""
        try:
            yield
        except Exception:
            raise
        except BaseException:
            log.info("Stopping the job %s.", self.id)
            remedy = f"if it runs, use `{self._command('stop')}`"
            with self._explained(f"could not stop the job {self.id}", remedy):
                self._client.stop_job(self.id)
            raise

    async def _copy_log(self) -> None:
        async for text in self._client.tail_job_logs(self.id):
            print(text, end="", file=sys.stderr, flush=True)

    def _command(self, verb: str) -> str:
        return f"ray job {verb} --address {self._address} {self.id}"

    @contextlib.contextmanager
    def _explained(self, problem: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise ClusterError(
                f"the token for {self._address} is missing or wrong: set RAY_AUTH_MODE=token and "
                "the cluster's RAY_AUTH_TOKEN, or RAY_AUTH_MODE=disabled if it has none"
            ) from None
        except (OSError, RuntimeError, ValueError, aiohttp.ClientError) as error:
            cause = _cause(str(error))
            raise ClusterError(f"{problem} at {self._address} ({cause}): {remedy}") from None


def _cause(report: str) -> str:
    """One line of Ray's report, which may hold a traceback and all that pip printed."""
    lines = [line.strip() for line in report.strip().splitlines()] or ["no cause is given"]
    from_pip = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR: ")]
    return redact((from_pip or lines)[-1]).rstrip(".")[:300]
