"""This module holds what all jobs share: an engine, its workers, and how a run ends."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ray_bpe.bpe.shard_server import CountingShard
from ray_bpe.corpus.sources import Inputs
from ray_bpe.corpus.splits import whole_files
from ray_bpe.counts.corpus import Corpus
from ray_bpe.counts.store import Stored
from ray_bpe.errors import ChangedFileError, InputError, MissingFileError
from ray_bpe.jit.ahead import kernel_bundle
from ray_bpe.jit.compile_pool import COMPILE_POOL
from ray_bpe.logs import plural, size_text
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.base import W
from ray_bpe.runtime.engines import describe_engine, start_engine, uses_ray
from ray_bpe.runtime.memory import Allowance
from ray_bpe.runtime.pool import Pool
from ray_bpe.runtime.progress import Progress
from ray_bpe.settings.config import Config
from ray_bpe.settings.inputs import InputOptions, ReadOptions
from ray_bpe.settings.running import RunOptions

log = logging.getLogger(__name__)

_STORED_ROWS_A_WORKER = 100_000


def inputs_of(config: Config) -> Inputs:
    return Inputs(config.options(InputOptions), config.options(ReadOptions))


def allowance_of(config: Config) -> Allowance:
    threads = 0 if uses_ray(config.address) else config.workers or 0
    return Allowance(config.worker_memory, config.scratch, threads)


def counting_shards(pretokenizer: Pretokenizer, config: Config) -> Callable[[], CountingShard]:
    return partial(CountingShard, pretokenizer, allowance_of(config))


def announce(config: Config) -> None:
    log.info("Engine: %s.", describe_engine(config.address))


def useful_workers(corpora: Sequence[Corpus], stored: Sequence[Stored] = ()) -> int:
    """Say what is to be read, and return the most workers that it can keep busy."""
    files = [file for corpus in corpora for file in corpus.files]
    if files:
        formats = ", ".join(sorted({file.format for file in files}))
        size = size_text(sum(file.size for file in files))
        log.info("Reading %s (%s), %s.", plural(len(files), "file"), formats, size)
    useful = sum(file.rows for s in stored for file in s.counted.files) // _STORED_ROWS_A_WORKER
    return useful + sum(len(corpus.splits_of(whole_files(corpus.files))) for corpus in corpora)


@contextlib.contextmanager
def running(
    config: Config, progress: Progress, make: Callable[[], W], most_useful: int
) -> Iterator[Pool[W]]:
    """Start workers, and give them this node's kernels. However the run ends, they end too."""
    try:
        with contextlib.closing(start_engine(config.address, kernel_bundle)) as engine:
            progress.export = engine.export
            try:
                yield Pool(engine, make, config.options(RunOptions), most_useful)
                COMPILE_POOL.finish()  # or each later run would start on the kernels that this one spared
            finally:
                progress.close()
                progress.export = lambda metrics: None
    except (MissingFileError, ChangedFileError) as error:
        file = error.location
        if file and file.is_local and uses_ray(config.address) and file.exists():
            raise InputError(
                f"{file} is only on the driver's disk, and workers on other nodes cannot read "
                "it: put it in object storage or on a disk that all nodes share"
            ) from None
        raise
