"""Workers as Ray actors.

Ray neither restarts nor retries them: a restarted actor would answer from blank state. The driver
creates every actor, so all of them end with it, and replaces those that die.
"""

import contextlib
import functools
import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, cast

import ray
from ray.util.metrics import Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_bpe.jit.ahead import kernel_bundle
from ray_bpe.logs import log_to_stderr
from ray_bpe.runtime.base import Actor, Departures, Placement, R, W
from ray_bpe.runtime.connection import connected
from ray_bpe.runtime.groups import Branch, RayGroup, relay
from ray_bpe.runtime.host import Call, Host, Place, Vitals
from ray_bpe.runtime.nodes import NodeWatch, living_nodes
from ray_bpe.runtime.peers import RayPeer, translate, value_of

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
        place = Place(ray.get_runtime_context().get_node_id(), where)
        self._host = Host(make, place, time.process_time)
        with self._host.recorder.recording("start"):
            pass  # it is charged all that this process has spent so far

    def run(self, number: float, call: Call) -> Any:
        return self._host.run(number, call)

    def relay(self, branch: Branch, total: Any, call: Call) -> Any:
        """Only the driver numbers and cancels calls, so this has a number that it never reaches."""
        return self._host.run(
            math.inf, Call(relay, (branch, total, call), {}), f"sum of {call.name}"
        )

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


class RayActor(Actor[W]):
    def __init__(self, handle: Any, watch: NodeWatch) -> None:
        super().__init__()
        self.handle, self.born, self._watch = handle, time.monotonic_ns(), watch

    def peer(self) -> RayPeer:
        return RayPeer(self._pickled, self.place.node, self._watch.address_of(self.place.node))

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps(self.handle)

    def _run(self, number: int, call: Call) -> Future[Any]:
        return cast(Future[Any], self.handle.run.remote(number, call).future())

    def _vitals(self) -> Future[Vitals]:
        return cast(Future[Vitals], self.handle.vitals.remote().future())

    def _cancel(self, through: int) -> None:
        self.handle.cancel.remote(through)

    def _end(self) -> None:
        ray.kill(self.handle)

    def _explain(self, error: BaseException) -> BaseException:
        return translate(error)


class _InObjectStore(Generic[R]):
    def __init__(self, value: R) -> None:
        self._reference = ray.put(value)

    def get(self) -> R:
        return cast(R, value_of(self._reference))


class RayEngine:
    name, most_at_once = "ray", math.inf

    def __init__(self, address: str) -> None:
        with contextlib.ExitStack() as stack:
            self._environment = stack.enter_context(connected(address))
            self._kernels = kernel_bundle()
            self._gauges = Gauges()
            stack.callback(self._gauges.close)
            self._watch = stack.enter_context(contextlib.closing(NodeWatch()))
            self._stack = stack.pop_all()
        self._stored = functools.lru_cache(4)(lambda value, _: ray.put(value))

    def slots(self, placement: Placement) -> int:
        avoided = self._avoided(placement)
        return sum(
            int(min(has.get("CPU", 0), has.get("memory", 0) / (placement.memory or 1)))
            for node, (_, has) in self._watch.nodes.items()
            if node not in avoided
        )

    def has_node(self, node: str) -> bool:
        return node in living_nodes()

    def departures(self) -> Departures:
        return self._watch.departures

    def start_worker(self, make: Callable[[], W], placement: Placement) -> Actor[W]:
        options: dict[str, Any] = {"memory": placement.memory}
        if placement.spread:
            options["scheduling_strategy"] = "SPREAD"
        if avoided := ",".join(self._avoided(placement)):
            options["label_selector"] = {"ray.io/node-id": f"!in({avoided})"}
        return self._start(_WORKER.options(**options), self._stored_once(make))

    def start_coordinator(self, make: Callable[[], W]) -> Actor[W]:
        here = NodeAffinitySchedulingStrategy(self._watch.here, soft=False)
        return self._start(_COORDINATOR.options(scheduling_strategy=here), make)

    def group(self, workers: Sequence[Actor[W]]) -> RayGroup[W]:
        by_age = sorted(cast(Sequence[RayActor[W]], workers), key=lambda worker: worker.born)
        return RayGroup([worker.peer() for worker in by_age])

    def share(self, value: R) -> _InObjectStore[R]:
        return _InObjectStore(value)

    def export(self, metrics: Mapping[str, float]) -> None:
        self._gauges.update(metrics)

    def close(self) -> None:
        self._stack.close()

    def _avoided(self, placement: Placement) -> frozenset[str]:
        return placement.avoided_nodes.union(*self.departures())

    def _stored_once(self, value: object) -> Any:
        """Ray would wait 10 s for the copy on a silent node, so after each there is a new one."""
        return self._stored(value, self.departures().silent)

    def _start(self, options: Any, make: Any) -> Actor[Any]:
        handle = options.remote(make, self._environment, self._stored_once(self._kernels))
        actor = RayActor[Any](handle, self._watch)
        self._stack.callback(actor.kill)
        return actor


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
