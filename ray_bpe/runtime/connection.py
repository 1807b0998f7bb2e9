"""Connecting to a Ray cluster, or starting a private one."""

import contextlib
import logging
import os
import re
import secrets
import signal
import site
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node

from ray_bpe.errors import ClusterSetupError

_NODE_STARTING_SECONDS = 2
_PRIVATE = {
    # Despite its name, this is what keeps Ray on loopback, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
}


@contextlib.contextmanager
def connected(address: str) -> Iterator[dict[str, str]]:
    """Yields the variables that workers must set. A connection of the caller's is left open."""
    if ray.is_initialized():
        yield {}
        return
    with contextlib.ExitStack() as stack:
        if address == "local":
            yield _start_private(stack)
        else:
            _check_is_node(os.environ.get("RAY_ADDRESS", "") if address == "auto" else address)
            _init(stack, address)
            yield {}


def _start_private(stack: contextlib.ExitStack) -> dict[str, str]:
    """A starting Ray asks the clouds' metadata addresses where it runs, unless its home folder has
    a launcher file. So it starts in a home that has one. Workers get the real home back, where the
    user's storage credentials are.
    """
    home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray_bpe-")))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    stack.enter_context(environment(_PRIVATE))
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Ray reads its token once a process, so this one stays for any later Ray.
    if not (Path.home() / ".ray/auth_token").exists() and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    else:
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(Path.home() / ".ray/auth_token"))
    # Nothing here uses the autoscaler or the API server, which take two seconds to start and stop.
    idle = mock.patch.multiple(Node, start_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT)
    with idle, environment({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
        _init(stack, "local", include_dashboard=False, _node_ip_address="127.0.0.1")
    return {"HOME": str(Path.home())}


def _init(stack: contextlib.ExitStack, address: str, **options: Any) -> None:
    on_terminate = signal.getsignal(signal.SIGTERM)
    stack.callback(ray.shutdown)
    try:
        ray.init(address, logging_level=logging.ERROR, **options)
    except (ConnectionError, RuntimeError, ValueError) as error:
        if "No node info found" in str(error.__cause__):  # it is a node of another cluster
            raise _no_node(address) from None
        cause = str(error).strip().partition("\n")[0]
        raise ClusterSetupError(
            f"cannot use Ray at {address!r} ({cause}): check --address, RAY_AUTH_TOKEN, and that "
            "the cluster runs this version of Ray and Python"
        ) from None
    finally:
        # Ray puts in a handler of its own. Where there was none, Ray's is better: it unwinds.
        if callable(on_terminate) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)


def _check_is_node(address: str) -> None:
    """A driver needs a node of the cluster on its own machine. Ray waits a minute for one."""
    end = time.monotonic() + _NODE_STARTING_SECONDS
    while re.fullmatch(r"[^/]+:\d+", address) and not _runs_ray():
        if time.monotonic() > end:
            raise _no_node(address)
        time.sleep(0.25)


def _runs_ray() -> bool:
    """A starting head answers for many seconds before its raylet is there."""
    names = {process.info["name"] for process in psutil.process_iter(["name"])}
    return not names.isdisjoint({"raylet", "gcs_server"})


def _no_node(address: str) -> ClusterSetupError:
    return ClusterSetupError(
        f"this machine is no node of the cluster at {address}: run the command on its head, or "
        f"send it with `ray-bpe submit --address http://{address.rpartition(':')[0]}:8265`"
    )


@contextlib.contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """None takes a variable away."""
    before = {name: os.environ.get(name) for name in variables}
    _set(variables)
    try:
        yield
    finally:
        _set(before)


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
