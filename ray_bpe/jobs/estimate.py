"""What a dry run says that a job would cost, from a sample of its corpus.

The time for each byte of text is measured on the sample. The constants come from runs of
`benchmarks/estimates.py`, and the store is taken to be that of docs/scaling.md.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from ray_bpe.corpus.sample import Sample
from ray_bpe.corpus.sources import Listed
from ray_bpe.corpus.splits import default_split_size, segments_of
from ray_bpe.kernels.strings import Strings
from ray_bpe.limits import usable_cpus
from ray_bpe.logs import one_line, plural, seconds_text, size_text
from ray_bpe.runtime.engines import allowance_of, uses_ray
from ray_bpe.settings.specs import Spec
from ray_bpe.storage.streams import REQUEST_BYTES, REQUESTS_AHEAD

_PROCESS_BYTES = 150_000_000  # of Python and the libraries
_STARTING_SECONDS, _RAYS_SECONDS, _PRIVATE_RAYS_SECONDS = 0.5, 2.0, 3.0
_FIXED_REQUESTS = 50  # for the lease, the status and the records
_LOCAL_READ_BYTES = 1 << 20
_REQUEST_SECONDS, _CONNECTION_BYTES_A_SECOND = 0.03, 100e6
_WORTHWHILE_SECONDS = 60  # of work for each worker of a cluster
_LEAST_MEMORY = 500_000_000
_CACHE_BYTES, _ENCODING_BYTES = 64_000_000, 40_000_000  # of a worker that encodes


class Recommended(msgspec.Struct):
    workers: int
    worker_memory: int


class Estimate(msgspec.Struct, kw_only=True):
    sample_bytes: int
    text_bytes: int
    distinct_pretokens: int | None
    tokens: int | None
    workers: int  # that the figures assume
    memory_bytes: int  # of all processes together
    scratch_bytes: int
    stored_bytes: int
    requests: int
    cpu_seconds: float
    seconds: float
    recommended: Recommended
    not_written: dict[str, str] = {}  # the files that cannot hold the result, with the reason


class Costs(NamedTuple):
    """Of a job's own work, beyond reading its corpus, with a given number of workers."""

    cpu_seconds: float = 0
    seconds: float = 0
    memory: float = 0  # of all workers, if nothing were spilled
    scratch: float = 0
    stored: float = 0
    files: float = 0  # that are written
    reads: float = 0  # requests for what the job has stored itself

    def then(self, later: "Costs") -> "Costs":
        both = Costs(*(one + other for one, other in zip(self, later, strict=True)))
        peaks = max(self.memory, later.memory), max(self.scratch, later.scratch)
        return both._replace(memory=peaks[0], scratch=peaks[1])


def estimate_of(
    spec: Spec,
    sources: Sequence[Listed],
    sample: Sample,
    tasks: int,
    costs_with: Callable[[int], Costs],
    passes: int = 1,
    distinct_pretokens: float | None = None,
    tokens: float | None = None,
) -> Estimate:
    """The corpus is read so many `passes`, in `tasks` that workers can share."""
    on_ray, reading = uses_ray(spec.address), passes * sample.reading_seconds
    worth = math.ceil((reading + costs_with(1).cpu_seconds) / _WORTHWHILE_SECONDS)
    best = max(min(max(worth, 2) if on_ray else usable_cpus(), tasks, spec.max_workers), 1)
    workers = spec.workers or best
    at_once = workers if on_ray else min(workers, usable_cpus())
    costs, (requests, waiting) = costs_with(at_once), _reading_costs(sources)
    start = _STARTING_SECONDS + on_ray * _RAYS_SECONDS
    start += (spec.address == "local") * _PRIVATE_RAYS_SECONDS
    memory = min(costs.memory, workers * allowance_of(spec).bytes_here() * 1.5)
    return Estimate(
        sample_bytes=sample.size,
        text_bytes=_rounded(sample.text_bytes),
        distinct_pretokens=None if distinct_pretokens is None else _rounded(distinct_pretokens),
        tokens=None if tokens is None else _rounded(tokens),
        workers=workers,
        memory_bytes=_rounded(memory + _PROCESS_BYTES * (workers + 2 if on_ray else 1)),
        scratch_bytes=_rounded(costs.scratch),
        stored_bytes=_rounded(costs.stored),
        requests=_rounded(passes * requests + 3 * costs.files + costs.reads + _FIXED_REQUESTS),
        cpu_seconds=round(reading + costs.cpu_seconds, 1),
        seconds=round(
            start + costs.seconds + (reading + passes * waiting) / min(at_once, tasks or 1), 1
        ),
        recommended=Recommended(best, _memory_for(costs_with(best).memory / best, spec)),
    )


def encoding_costs(sample: Sample, encode: Callable[[Strings], int]) -> tuple[float, float]:
    """Return the tokens and the CPU seconds of the whole corpus. `encode` counts tokens."""
    tokens, half = 0, len(sample.batches) // 2
    for batch in sample.batches[:half]:  # which fill its cache
        tokens += encode(batch.documents)
    began = time.process_time()
    tokens += sum(encode(batch.documents) for batch in sample.batches[half:])
    timed = sum(batch.documents.total_bytes for batch in sample.batches[half:])
    seconds = (time.process_time() - began) * sample.text_bytes / (timed or 1)
    return tokens * sample.text_bytes / (sample.size or 1), seconds


def encoding_memory(sample: Sample, workers: int) -> float:
    """A cache fills with some gigabytes of text."""
    return workers * (_ENCODING_BYTES + _CACHE_BYTES * math.sqrt(min(sample.text_bytes / 1e8, 16)))


def _reading_costs(sources: Sequence[Listed]) -> tuple[float, float]:
    """Return the requests, and the seconds for which they would keep one worker waiting."""
    requests = waiting = 0.0
    for source, files, reading in sources:
        size, is_local = sum(file.size for file in files), files[0].location.is_local
        segments = sum(1 for _ in segments_of(files, reading, default_split_size(files)))
        opening = 2 * len(files) + 4 * max(segments - len(files), 0)
        part = min((source.max_bytes or size) / size, 1)
        requests += part * (opening + size / (_LOCAL_READ_BYTES if is_local else REQUEST_BYTES))
        transfer = size / _CONNECTION_BYTES_A_SECOND / REQUESTS_AHEAD
        waiting += 0 if is_local else part * (opening * _REQUEST_SECONDS + transfer)
    return requests, waiting


def _memory_for(wanted: float, spec: Spec) -> int:
    """Recommend what spares a worker the scratch disk, as far as its machine has that."""
    available = allowance_of(spec)._replace(memory=None, threads=0).bytes_here()
    return _rounded(min(max(2 * wanted, _LEAST_MEMORY), available))


def _rounded(amount: float) -> int:
    """More than two digits would only seem exact."""
    return int(float(f"{amount:.2g}"))


def render_estimate(estimate: dict[str, Any]) -> str:
    counts = {name.replace("_", " "): estimate[name] for name in ("distinct_pretokens", "tokens")}
    rows = {
        "text": size_text(estimate["text_bytes"]),
        **{name: f"{count:,}" for name, count in counts.items() if count is not None},
        **{name: size_text(estimate[f"{name}_bytes"]) for name in ("memory", "scratch", "stored")},
        "requests": f"{estimate['requests']:,}",
        "time": seconds_text(estimate["seconds"]),
        "with": plural(estimate["workers"], "worker"),
    }
    workers, memory = estimate["recommended"]["workers"], estimate["recommended"]["worker_memory"]
    return "\n".join(
        [
            f"These are estimates, from a sample of {size_text(estimate['sample_bytes'])}:",
            *(f"  {name:<20}{value}" for name, value in rows.items()),
            *(one_line(f"No {name}: {why}.") for name, why in estimate["not_written"].items()),
            f"Recommended: --workers {workers} --worker-memory {memory // 1_000_000}MB",
            "Nothing was written.",
        ]
    )
