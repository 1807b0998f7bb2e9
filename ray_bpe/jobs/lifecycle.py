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
from ray_bpe.jobs.job_package import on_the_head
from ray_bpe.runtime.base import R, W
from ray_bpe.runtime.engines import allowance_of, prepare_engine, started_engine, uses_ray
from ray_bpe.runtime.pool import Demand, Pool
from ray_bpe.runtime.progress import Progress, now
from ray_bpe.runtime.trace import TRACE_MARK, Record, as_trace_events, summary
from ray_bpe.settings.specs import Spec
from ray_bpe.storage.commit import OneFile, Output
from ray_bpe.storage.copies import gathering_originals
from ray_bpe.storage.credentials import redact
from ray_bpe.storage.location import Location
from ray_bpe.storage.requests import waiting_out_outages

S = TypeVar("S", bound=Spec)
Made = TypeVar("Made")

_LIBRARIES = ("ray_bpe", "ray", "numpy", "pyarrow", "regex", "fsspec")


class Job(abc.ABC, Generic[S, Made, R]):
    def __init__(self, spec: S) -> None:
        self.spec, self.progress, self.allowance = spec, Progress(), allowance_of(spec)
        self.until_the_end = contextlib.ExitStack()
        self._records: dict[str, list[Record]] = {}  # by actor

    def run(self) -> R:
        self.spec.require(*self.spec.required)
        prepare_engine(self.spec.address)
        status = self.to_write(self.spec.status) if self.spec.status else self.status_folder()
        with self.progress.reporting_to(status), self.until_the_end:
            has_nodes = uses_ray(self.spec.address) and self.spec.address != "local"
            originals = self.until_the_end.enter_context(gathering_originals(has_nodes))
            self.until_the_end.enter_context(on_the_head(self.spec))
            trace = OneFile(self.to_write(self.spec.trace), TRACE_MARK) if self.spec.trace else None
            for output in [*self.plan(), *filter(None, [trace])]:
                output.check()
            self.progress.publish()
            with waiting_out_outages():  # from here on, there is work to lose
                originals.sample()
                made = self.work()
                originals.check()
                self.progress.begin("publishing")
                result = self.commit(made)
                if trace:
                    events = as_trace_events(self._records | {"driver": self.progress.records()})
                    trace.publish(events)
                return result

    @abc.abstractmethod
    def status_folder(self) -> Location | None:
        """Return where the status goes by default."""

    @abc.abstractmethod
    def plan(self) -> Sequence[Output]:
        """List the inputs, check what can be checked before any work, and return the outputs."""

    @abc.abstractmethod
    def work(self) -> Made:
        """Run tasks on `workers`."""

    @abc.abstractmethod
    def commit(self, made: Made) -> R:
        """Publish the result, and return what a caller in Python gets."""

    @contextlib.contextmanager
    def workers(self, make: Callable[[], W], demand: Demand) -> Iterator[Pool[W]]:
        """Start workers. However the block ends, they end too."""
        try:
            with started_engine(self.spec.address) as engine, self.progress.exported(engine.export):
                yield (pool := Pool(engine, make, self.spec, demand))
                pool.collect_records(pool.actors)
                for actor in pool.actors:
                    self._records[f"{len(self._records)}: {actor.place.description}"] = (
                        actor.records
                    )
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
        self.progress.close()
        hidden: dict[str, Any] = {
            key: dict.fromkeys(getattr(self.spec, key), "***")
            for key in ("input_storage_options", "output_storage_options")
        }
        versions = {n: sys.modules[n].__version__ for n in _LIBRARIES if n in sys.modules}
        versions |= {"python": platform.python_version(), "numba": metadata.version("numba")}
        return {
            "finished": now(),
            "run": self.progress.run_id,
            "seconds": self.progress.seconds,
            "calls": summary(chain.from_iterable(self._records.values())),
            "settings": _redacted(msgspec.to_builtins(replace(self.spec, **hidden))),
            "versions": versions,
        }


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(inner) for inner in value]
    return redact(value) if isinstance(value, str) else value
