"""A job's progress at Ray's Prometheus endpoint."""

import threading
from collections.abc import Mapping

import ray
from ray.util.metrics import Gauge

_REPEAT_SECONDS = 1.0
_JOB_LABEL = "ray_job"  # Prometheus keeps `job` for itself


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
