"""This module reads plain text, where a file is one document unless special tokens divide it."""

import re
from collections.abc import Iterator

import numpy as np

from ray_bpe.corpus.blocks import Block, Cuts, read_blocks
from ray_bpe.corpus.files import no_fields_error
from ray_bpe.corpus.reading import Reading
from ray_bpe.corpus.totals import BAD_TEXT_REMEDY, Batch
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import is_utf8

_INVALID_BYTES = re.compile("[\udc80-\udcff]+")


def read_text(reading: Reading, cuts: Cuts) -> Iterator[Batch]:
    if reading.keep:
        raise no_fields_error("--keep", reading.file)
    for block in read_blocks(reading, cuts):
        documents = Strings(block.data, np.array([0, len(block.data)]))
        if not is_utf8(documents):
            documents = _mended(block, reading)
        yield Batch(documents, continues=not block.is_first)


def _mended(block: Block, reading: Reading) -> Strings:
    """Skipped bytes end a document: joining their neighbours would invent a word."""
    data = block.data.tobytes()
    valid = [run.encode() for run in _INVALID_BYTES.split(data.decode(errors="surrogateescape"))]
    where = reading.place(block.offset + len(valid[0]))
    problem = f"{reading.file.location} is not valid {reading.options.encoding.upper()} at {where}"
    reading.tolerate(problem, BAD_TEXT_REMEDY)
    invalid = len(data) - sum(map(len, valid))
    if reading.options.on_invalid == "skip":
        reading.totals.skipped_bytes += invalid
        return Strings.of(valid)
    reading.totals.replaced_bytes += invalid
    return Strings.of_texts([data.decode(errors="replace")])
