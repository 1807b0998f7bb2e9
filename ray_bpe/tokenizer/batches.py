"""This module encodes many texts on several threads, a block of them at a time.

Turning texts into UTF-8 and ids into lists needs the GIL, and the kernels between do not. With
small blocks, one thread makes its lists while the others are in kernels.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from ray_bpe.limits import usable_cpus
from ray_bpe.tokenizer.encoder import Encoder

_BLOCK_CHARACTERS = 1 << 18
_USUAL_THREADS = 4  # more would mostly wait for the GIL


def encode_batch(encoder: Encoder, texts: list[str], threads: int | None) -> list[list[int]]:
    """The calling thread is one of the `threads`, and takes each block that no other has begun.

    If it only waited for results, each would wake it to contend for the GIL.
    """
    if sum(map(len, texts)) <= _BLOCK_CHARACTERS:
        return encoder.list_each(texts)
    blocks, helpers = _blocks_of(texts), (threads or min(usable_cpus(), _USUAL_THREADS)) - 1
    pool, jobs = ThreadPoolExecutor(max(helpers, 1)), {}
    try:
        with contextlib.suppress(RuntimeError):  # a pool takes no work once the main thread ends
            # Neighbours have words in common, which each cache must merge: so start far apart.
            for i in reversed(range(1, len(blocks) if helpers else 0)):
                jobs[i] = pool.submit(encoder.list_each, blocks[i])
        unclaimed = (i for i in range(len(blocks)) if i not in jobs or jobs[i].cancel())
        own = {i: encoder.list_each(blocks[i]) for i in unclaimed}
        return [row for i in range(len(blocks)) for row in own.get(i) or jobs[i].result()]
    finally:
        pool.shutdown(cancel_futures=True)


def _blocks_of(texts: list[str]) -> list[list[str]]:
    numbers = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum() // _BLOCK_CHARACTERS
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    return [texts[first:end] for first, end in pairwise([*firsts, len(texts)])]
