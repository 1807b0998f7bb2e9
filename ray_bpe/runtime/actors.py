"""Workers as Ray actors.

Ray neither restarts nor retries them: a restarted actor would answer from blank state. The driver
creates every actor, so all of them end with it, and replaces those that die.
"""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, NamedTuple, cast

import ray
from ray import exceptions
from ray.util.metrics import Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_bpe.errors import RayBpeError
from ray_bpe.jit.ahead import kernel_bundle
from ray_bpe.logs import log_to_stderr
from ray_bpe.runtime.base import Actor, Group, Placement, R, W, WorkerLostError
from ray_bpe.runtime.connection import connected
from ray_bpe.runtime.host import BEAT_SECONDS, Call, Host, Place, Vitals, wait_on_others

FAN_IN = 16  # replies are summed in a tree, so that no process receives more
_LOSSES = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.ObjectLostError,
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
    exceptions.LocalRayletDiedError,
    exceptions.RuntimeEnvSetupError,
    exceptions.ActorUnschedulableError,
    MemoryError,
)
# Threads beside the one that runs an actor's calls.
_SIDE_THREADS = {"watching": 1, "peeking": 1}
_OPTIONS: dict[str, Any] = {"concurrency_groups": _SIDE_THREADS}
_REPEAT_SECONDS = 1.0
_JOB_LABEL = "ray_job"  # Prometheus keeps `job` for itself


class _RayHost:
    def __init__(
        self,
        make: Callable[[], object],
        environment: Mapping[str, str],
        store_kernels: Callable[[], None],
    ) -> None:
        os.environ.update(environment)
        log_to_stderr()
        store_kernels()
        where = f"process {os.getpid()} on {ray.util.get_node_ip_address()}"
        self._host = Host(make, Place(ray.get_runtime_context().get_node_id(), where))

    def run(self, number: float, call: Call) -> Any:
        return self._host.run(number, call)

    @ray.method(concurrency_group="peeking")
    def peek(self, call: Call) -> Any:
        return self._host.peek(call)

    @ray.method(concurrency_group="watching")
    def cancel(self, through: int) -> None:
        self._host.cancel(through)

    @ray.method(concurrency_group="watching")
    def vitals(self) -> Vitals:
        return self._host.vitals()


# Two names for one class, to tell them apart in Ray's dashboard and in `ps`.
class ShardActor(_RayHost):
    pass


class CoordinatorActor(_RayHost):
    pass


_WORKER: Any = ray.remote(num_cpus=1, **_OPTIONS)(ShardActor)
_COORDINATOR: Any = ray.remote(num_cpus=0, **_OPTIONS)(CoordinatorActor)


# Workers hold every CPU, and are idle while their replies are summed.
@ray.remote(num_cpus=0, max_retries=0)
def _sum_replies(total: Callable[[Iterable[Any]], Any], *replies: Any) -> Any:
    return total(replies)


class RayPeer(NamedTuple):
    handle: Any

    def peek(self, call: Call) -> Any:
        (reply,) = _when_ready([self.handle.peek.remote(call)])
        return _value_of(reply)


class RayActor(Actor[W]):
    def __init__(self, handle: Any) -> None:
        super().__init__()
        self.handle = handle

    def peer(self) -> RayPeer:
        return RayPeer(self.handle)

    def _run(self, number: int, call: Call) -> Future[Any]:
        return cast(Future[Any], self.handle.run.remote(number, call).future())

    def _vitals(self) -> Future[Vitals]:
        return cast(Future[Vitals], self.handle.vitals.remote().future())

    def _cancel(self, through: int) -> None:
        self.handle.cancel.remote(through)

    def _end(self) -> None:
        ray.kill(self.handle)

    def _explain(self, error: BaseException) -> BaseException:
        return _translate(error)


class RayGroup(Group[W]):
    def __init__(self, handles: Sequence[Any], fan_in: int) -> None:
        self._handles, self._fan_in = handles, fan_in

    def total_of(self, total: Callable[[Iterable[R]], R], call: Call) -> R:
        stored_once = ray.put(call)
        # Only the driver numbers and cancels calls, so these have a number that it never reaches.
        replies = [handle.run.remote(math.inf, stored_once) for handle in self._handles]
        if len(sums := replies) <= (fan_in := self._fan_in):
            return total(map(_value_of, _when_ready(replies)))
        while len(sums) > 1:
            groups = (sums[i : i + fan_in] for i in range(0, len(sums), fan_in))
            sums = [_sum_replies.remote(total, *group) for group in groups]
        wait = partial(ray.wait, num_returns=len(replies), timeout=BEAT_SECONDS, fetch_local=False)
        # Nobody watches the tasks that sum, so waiting for them alone is no sign of life.
        while wait(replies)[1]:
            wait_on_others()
        return cast(R, _value_of(sums[0]))


class _InObjectStore(Generic[R]):
    def __init__(self, value: R) -> None:
        self._reference = ray.put(value)

    def get(self) -> R:
        return cast(R, _value_of(self._reference))


class RayEngine:
    name = "ray"
    most_peers = 16.0

    def __init__(self, address: str) -> None:
        with contextlib.ExitStack() as stack:
            self._environment = stack.enter_context(connected(address))
            self._kernels = ray.put(kernel_bundle())
            self._gauges = Gauges()
            stack.callback(self._gauges.close)
            self._stack = stack.pop_all()

    def slots(self, placement: Placement) -> int:
        return sum(
            int(min(has.get("CPU", 0), has.get("memory", 0) / (placement.memory or 1)))
            for node, has in _resources_by_node().items()
            if node not in placement.avoided_nodes
        )

    def has_node(self, node: str) -> bool:
        return node in _resources_by_node()

    def start_worker(self, make: Callable[[], W], placement: Placement) -> Actor[W]:
        options: dict[str, Any] = {"memory": placement.memory}
        if placement.spread:
            options["scheduling_strategy"] = "SPREAD"
        if avoided := ",".join(placement.avoided_nodes):
            options["label_selector"] = {"ray.io/node-id": f"!in({avoided})"}
        return self._start(_WORKER.options(**options), make)

    def start_coordinator(self, make: Callable[[], W]) -> Actor[W]:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        return self._start(_COORDINATOR.options(scheduling_strategy=here), make)

    def group(self, workers: Sequence[Actor[W]]) -> RayGroup[W]:
        return RayGroup([cast(RayActor[W], worker).handle for worker in workers], FAN_IN)

    def share(self, value: R) -> _InObjectStore[R]:
        return _InObjectStore(value)

    def export(self, metrics: Mapping[str, float]) -> None:
        self._gauges.update(metrics)

    def close(self) -> None:
        self._stack.close()

    def _start(self, options: Any, make: Callable[[], W]) -> Actor[W]:
        actor = RayActor[W](options.remote(make, self._environment, self._kernels))
        self._stack.callback(actor.kill)
        return actor


def _resources_by_node() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _when_ready(replies: list[Any]) -> Iterator[Any]:
    while replies:
        ready, replies = ray.wait(replies, timeout=BEAT_SECONDS)
        wait_on_others()
        yield from ready


def _value_of(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except exceptions.RayError as error:
        raise _translate(error) from None


def _translate(error: BaseException) -> BaseException:
    """Our own errors come out as they were raised. A bug keeps its remote traceback."""
    cause = error
    while isinstance(cause, exceptions.RayTaskError):
        cause = cause.cause
    if isinstance(cause, RayBpeError | WorkerLostError):
        return cause
    if isinstance(cause, exceptions.OutOfMemoryError | MemoryError):
        return WorkerLostError("it ran out of memory")
    if isinstance(cause, _LOSSES):
        lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
        return WorkerLostError(lines[-1] if lines else repr(cause))
    return error


class Gauges:
    """Ray drops a gauge that is not set again and again, so a thread repeats the last values."""

    def __init__(self) -> None:
        self._tags = {_JOB_LABEL: ray.get_runtime_context().get_job_id()}
        self._values: dict[str, float] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name="ray_bpe", daemon=True)
        self._thread.start()

    def update(self, metrics: Mapping[str, float]) -> None:
        self._values = {**self._values, **metrics}  # a new dict, as the thread reads the old one

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _repeat(self) -> None:
        gauges: dict[str, Gauge] = {}
        while not self._closed.wait(_REPEAT_SECONDS):
            for name, value in self._values.items():
                if name not in gauges:
                    gauges[name] = Gauge(f"bpe_{name}", f"ray_bpe: {name}", (_JOB_LABEL,))
                gauges[name].set(value, self._tags)
