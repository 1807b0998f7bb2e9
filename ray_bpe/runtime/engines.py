"""This module picks the engine: Ray actors if there is a cluster to use, and else threads."""

import json
import os
import sys
from collections.abc import Callable

from ray_bpe.runtime.base import Engine

# Ray sets this for the driver of a submitted job.
_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def describe_engine(address: str | None) -> str:
    if _ray_is_initialised():
        return "Ray actors, on the cluster that this program is connected to"
    if address == "local":
        return "Ray actors, on a private local Ray"
    if address:
        return f"Ray actors, on the cluster at {address}"
    if _JOB_VARIABLE in os.environ:
        return "Ray actors, on the cluster of this Ray job"
    return "threads, on this machine"


def job_id() -> str | None:
    """Ray's id for the submitted job that this process is the driver of."""
    metadata = json.loads(os.environ.get(_JOB_VARIABLE, "{}")).get("metadata") or {}
    return str(metadata.get("job_submission_id", "")) or None


def uses_ray(address: str | None) -> bool:
    return bool(address) or _JOB_VARIABLE in os.environ or _ray_is_initialised()


def start_engine(
    address: str | None, make_setup: Callable[[], Callable[[], object]] | None = None
) -> Engine:
    """`make_setup` is called once Ray is up. Each actor first runs the function it returns."""
    if not uses_ray(address):
        from ray_bpe.runtime.threads import ThreadEngine

        return ThreadEngine()
    # Under `uv run`, Ray would upload the current folder and start its workers through uv.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    from ray_bpe.runtime.actors import RayEngine

    return RayEngine(address or "auto", make_setup)


def _ray_is_initialised() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())
