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
    with ThreadPoolExecutor(threads) as pool:
        return list(chain.from_iterable(pool.map(encoder.list_each, blocks)))


def _blocks_of(texts: list[str]) -> list[list[str]]:
    numbers = np.fromiter(map(len, texts), np.int64, len(texts)).cumsum() // _BLOCK_CHARACTERS
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    return [texts[first:end] for first, end in pairwise([*firsts, len(texts)])]
