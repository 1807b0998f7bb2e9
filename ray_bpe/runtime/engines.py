"""Picking and starting the engine: Ray actors if there is a cluster to use, and else threads."""

import contextlib
import json
import os
import socket
import sys
from collections.abc import Iterator

from ray_bpe.errors import ClusterError, ClusterSetupError
from ray_bpe.jit.ahead import compile_imported, finish_compiling
from ray_bpe.logs import log
from ray_bpe.runtime.base import Engine
from ray_bpe.runtime.memory import Allowance
from ray_bpe.runtime.threads import ThreadEngine
from ray_bpe.settings.running import RunOptions
from ray_bpe.storage.credentials import redact

# Ray sets this for the driver of a submitted job.
_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def prepare_engine(address: str | None) -> None:
    """Say where the job will run, and get its kernels ready while it plans."""
    cluster = _cluster_of(address)
    log.info("Engine: %s.", f"Ray actors, on {cluster}" if cluster else "threads, on this machine")
    compile_imported()


@contextlib.contextmanager
def started_engine(address: str | None) -> Iterator[Engine]:
    compile_imported()  # what planning has added
    engine = _ray_engine(address) if uses_ray(address) else ThreadEngine()
    with contextlib.closing(engine):
        yield engine
        finish_compiling()


def check_reachable(address: str | None) -> None:
    """Ray itself would keep trying for many minutes."""
    if not address or address in ("local", "auto") or _is_connected():
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdigit() and int(port) < 65536):
        raise ClusterSetupError(
            f"the address {redact(address)!r} is not local, auto or HOST:PORT: to send a job to a "
            "cluster's http:// address, use `ray-bpe submit`"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise ClusterError(
            f"no Ray head answers at {address} ({error}): start one, or check --address"
        ) from None


def uses_ray(address: str | None) -> bool:
    return _cluster_of(address) is not None


def allowance_of(options: RunOptions) -> Allowance:
    threads = 0 if uses_ray(options.address) else options.workers or 0
    return Allowance(options.worker_memory, options.scratch, threads)


def job_id() -> str | None:
    """Ray's id for the submitted job that this process is the driver of."""
    metadata = json.loads(os.environ.get(_JOB_VARIABLE, "{}")).get("metadata") or {}
    return str(metadata.get("job_submission_id", "")) or None


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _cluster_of(address: str | None) -> str | None:
    if _is_connected():
        return "the cluster that this program is connected to"
    if address:
        return "a private local Ray" if address == "local" else f"the cluster at {redact(address)}"
    return "the cluster of this Ray job" if _JOB_VARIABLE in os.environ else None


def _ray_engine(address: str | None) -> Engine:
    check_reachable(address)
    # Under `uv run`, Ray would upload the current folder and start its workers through uv.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    from ray_bpe.runtime.actors import RayEngine

    return RayEngine(address or "auto")
