"""Generated text whose vocabulary never stops growing.

Words are drawn by rank from an unbounded Zipf law, so distinct words grow as a power of the size
(about 0.8, faster than natural text). A word spells its rank in syllables of unequal frequency.
"""

import numba
import numpy as np

_CONSONANTS = np.frombuffer(b"tttnnnsssrrhhddllcmwfgypbvkjxqzt", np.uint8)
_VOWELS = np.frombuffer(b"eeeaaooiiuyeaoei", np.uint8)
_EXPONENT = 1.25
_BLOCK = 1 << 24


@numba.njit
def _fill(block, seed):
    np.random.seed(seed)
    end = 0
    while end < len(block) - 64:
        rank = np.int64((1 - np.random.random()) ** (-1 / (_EXPONENT - 1)) % 1e15)
        block[end] = ord(" ")
        end += 1
        letters, rank = rank, rank * 4096
        while rank:
            letters = letters * 6364136223846793005 + 1442695040888963407
            block[end], block[end + 1] = (
                _CONSONANTS[letters >> 59 & 31],
                _VOWELS[letters >> 50 & 15],
            )
            end, rank = end + 2, rank >> 6
    return end


def write(folder, total_bytes, files):
    """Files that exist are left alone."""
    folder.mkdir(parents=True, exist_ok=True)
    paths, block = [folder / f"{i}.txt" for i in range(files)], np.empty(_BLOCK, np.uint8)
    for number, path in enumerate(paths):
        if not path.exists():
            with (partial := path.with_name(".partial")).open("wb") as file:
                for seed in range(number << 20, (number + 1) << 20):
                    file.write(block[: _fill(block, seed)].data)
                    file.write(b"<|endoftext|>")
                    if file.tell() >= total_bytes / files:
                        break
            partial.rename(path)
    return paths
