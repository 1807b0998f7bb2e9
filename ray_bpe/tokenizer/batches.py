"""This module encodes many texts on several threads, a block of them at a time.

Turning texts into UTF-8 and ids into lists needs the GIL, and the kernels between do not. With
small blocks, one thread makes its lists while the others are in kernels.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise

import numpy as np

from ray_bpe.limits import usable_cpus
from ray_bpe.tokenizer.encoder import Encoder

_BLOCK_CHARACTERS = 1 << 18
_USUAL_THREADS = 4  # more would mostly wait for the GIL


def encode_batch(encoder: Encoder, texts: list[str], threads: int | None) -> list[list[int]]:
    if sum(map(len, texts)) <= _BLOCK_CHARACTERS:
        return encoder.list_each(texts)
    blocks = _blocks_of(texts)
    threads = min(threads or min(usable_cpus(), _USUAL_THREADS), len(blocks))
    if threads == 1:
        return list(chain.from_iterable(map(encoder.list_each, blocks)))
    pool = ThreadPoolExecutor(threads - 1)
    try:
        futures = [pool.submit(encoder.list_each, block) for block in blocks]
        # This thread takes each block that no other has begun. If it only waited for results, each
        # would wake it to contend for the GIL.
        own = {i: encoder.list_each(blocks[i]) for i, job in enumerate(futures) if job.cancel()}
        return [row for i, job in enumerate(futures) for row in own.get(i) or job.result()]
    finally:
        pool.shutdown(cancel_futures=True)


def _blocks_of(texts: list[str]) -> list[list[str]]:
    numbers = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum() // _BLOCK_CHARACTERS
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    return [texts[first:end] for first, end in pairwise([*firsts, len(texts)])]
