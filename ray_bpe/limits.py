"""The sizes past which input is refused, and the machine's own limits."""

import os

# A JSON line, a Parquet value, or a stretch of plain text with no place to cut it.
MAX_RECORD_BYTES = 256 << 20
MAX_PRETOKEN_BYTES = 64 << 20
MAX_VOCAB_SIZE = 1 << 24
# Of all learned tokens. Within one long word, each token may be the last one and a byte more.
MAX_VOCAB_BYTES = 128 << 20
# Counts are signed 64-bit integers. No pair outnumbers the weighted bytes of the corpus.
MAX_WEIGHTED_BYTES = (1 << 63) - 1


def usable_cpus() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
