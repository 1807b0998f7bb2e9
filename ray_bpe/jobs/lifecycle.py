"""The life of every job: a typed spec, a plan, work on a pool, and a commit."""

import abc
import contextlib
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from itertools import chain
from typing import Any, Generic, TypeVar

import msgspec

from ray_bpe.errors import ChangedFileError, InputError, MissingFileError
from ray_bpe.jobs.estimate import Estimate
from ray_bpe.jobs.job_package import on_the_head
from ray_bpe.logs import log
from ray_bpe.runtime.base import R, W
from ray_bpe.runtime.engines import (
    allowance_of,
    check_reachable,
    job_id,
    prepare_engine,
    started_engine,
    uses_ray,
)
from ray_bpe.runtime.phases import PhaseCosts, bottleneck, phase_costs
from ray_bpe.runtime.pool import Demand, Pool
from ray_bpe.runtime.progress import Progress
from ray_bpe.runtime.status import now
from ray_bpe.runtime.trace import TRACE_MARK, Record, as_trace_events, summary
from ray_bpe.settings.specs import Spec
from ray_bpe.storage.commit import OneFile, Output, check_writable
from ray_bpe.storage.copies import gathering_originals
from ray_bpe.storage.credentials import redact
from ray_bpe.storage.location import Location
from ray_bpe.storage.requests import waiting_out_outages

S = TypeVar("S", bound=Spec)
Made = TypeVar("Made")

_LIBRARIES = ("ray_bpe", "ray", "numpy", "pyarrow", "regex", "fsspec")


class BaseJob(abc.ABC, Generic[S, Made, R]):
    def __init__(self, spec: S) -> None:
        self.spec, self.progress, self.allowance = spec, Progress(), allowance_of(spec)
        self.until_the_end = contextlib.ExitStack()
        self._pools: list[Pool[Any]] = []

    def run(self) -> R:
        spec = self.spec
        with self.progress.reporting(self._phase_costs), self.until_the_end:
            spec.require(*spec.required)
            prepare_engine(spec.address)
            if folder := self._status_folder():
                # An output may be another's, until planning has shown that it is not.
                is_output = bool(spec.output) and folder == self.to_write(spec.output)
                self.progress.keep_in(folder, bool(job_id() or spec.status), not is_output)
            has_nodes = uses_ray(spec.address) and spec.address != "local"
            originals = self.until_the_end.enter_context(gathering_originals(has_nodes))
            self.until_the_end.enter_context(on_the_head(spec))
            trace = self._plan_and_check()
            self.progress.store()
            with waiting_out_outages():  # from here on, there is work to lose
                originals.sample()
                made = self.work()
                originals.check()
                self.progress.begin("publishing")
                result = self.commit(made)
                if trace:
                    records = self._records() | {"driver": self.progress.records()}
                    trace.publish(as_trace_events(records))
        if self._pools:
            log.info("Bottleneck: %s.", self.progress.status.bottleneck)
        return result

    def dry_run(self) -> dict[str, Any]:
        """Plan as `run` does, and then only estimate. Not even a status is written."""
        spec = self.spec
        spec.require(*spec.required)
        prepare_engine(spec.address)
        check_reachable(spec.address)
        with on_the_head(spec):
            self._plan_and_check()
            if spec.status:
                check_writable(self.to_write(spec.status))
            if spec.scratch and not uses_ray(spec.address):
                check_writable(Location.of(spec.scratch))
            estimate = msgspec.json.decode(msgspec.json.encode(self.estimate()))
        return {"command": spec.command, "estimate": estimate}

    def summary(self, result: R) -> dict[str, Any]:
        """Return what `--json` prints of a run that has ended."""
        status = msgspec.to_builtins(self.progress.status)
        about = {"command": self.spec.command, "output": str(self.to_write(self.spec.output))}
        return about | {key: status[key] for key in ("run", "job", "phases", "bottleneck")}

    @abc.abstractmethod
    def status_folder(self) -> Location | None:
        """Return where the status goes by default."""

    @abc.abstractmethod
    def plan(self) -> Sequence[Output]:
        """List the inputs, check what can be checked before any work, and return the outputs."""

    @abc.abstractmethod
    def estimate(self) -> Estimate:
        """Say from a sample what the planned work would cost."""

    @abc.abstractmethod
    def work(self) -> Made:
        """Run tasks on `workers`."""

    @abc.abstractmethod
    def commit(self, made: Made) -> R:
        """Publish the result, and return what a caller in Python gets."""

    @contextlib.contextmanager
    def workers(self, make: Callable[[], W], demand: Demand) -> Iterator[Pool[W]]:
        """Start workers. However the block ends, they end too."""
        if uses_ray(self.spec.address):
            self.progress.begin("starting")
        try:
            with started_engine(self.spec.address) as engine, self.progress.exported(engine.export):
                self._pools.append(pool := Pool(engine, make, self.spec, demand))
                yield pool
                pool.collect_records([*pool.workers, *pool.coordinators])
                self.progress.record_as("finishing")
        except (MissingFileError, ChangedFileError) as error:
            file = error.location
            if file and file.is_local and uses_ray(self.spec.address) and file.exists():
                raise InputError(
                    f"{file} is only on the driver's disk, and workers on other nodes cannot reach "
                    "it: put it in object storage or on a disk that all nodes share"
                ) from None
            raise

    def to_read(self, url: str | None) -> Location:
        return Location.of(url or "", self.spec.input_storage_options)

    def to_write(self, url: str | None) -> Location:
        return Location.of(url or "", self.spec.output_storage_options)

    def run_record(self) -> dict[str, Any]:
        """Return what `run.json` says of any run. Storage options appear by name only."""
        phases = self._phase_costs()
        hidden: dict[str, Any] = {
            key: dict.fromkeys(getattr(self.spec, key), "***")
            for key in ("input_storage_options", "output_storage_options")
        }
        versions = {n: sys.modules[n].__version__ for n in _LIBRARIES if n in sys.modules}
        versions |= {"python": platform.python_version(), "numba": metadata.version("numba")}
        return {
            "finished": now(),
            "run": self.progress.run_id,
            "seconds": {name: phase.seconds for name, phase in phases.items()},
            "phases": phases,
            "bottleneck": bottleneck(phases),
            "calls": summary(chain.from_iterable(self._records().values())),
            "settings": _redacted(msgspec.to_builtins(replace(self.spec, **hidden))),
            "versions": versions,
        }

    def _status_folder(self) -> Location | None:
        return self.to_write(self.spec.status) if self.spec.status else self.status_folder()

    def _plan_and_check(self) -> OneFile | None:
        """Return where the trace goes."""
        trace = OneFile(self.to_write(self.spec.trace), TRACE_MARK) if self.spec.trace else None
        for output in [*self.plan(), *filter(None, [trace])]:
            output.check()
        return trace

    def _records(self, *kinds: str) -> dict[str, list[Record]]:
        """Return those of the workers or the coordinators or both, by a name for each actor."""
        actors = {
            "worker": [actor for pool in self._pools for actor in pool.workers],
            "coordinator": [actor for pool in self._pools for actor in pool.coordinators],
        }
        return {
            f"{kind} {number}, {actor.place.description}": actor.records()
            for kind in kinds or actors
            for number, actor in enumerate(actors[kind], 1)
        }

    def _phase_costs(self) -> dict[str, PhaseCosts]:
        others = [*chain.from_iterable(self._records("coordinator").values())]
        are_threads = all(pool.engine.name == "threads" for pool in self._pools)
        return phase_costs(self.progress.records(), self._records("worker"), others, are_threads)


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(inner) for inner in value]
    return redact(value) if isinstance(value, str) else value
