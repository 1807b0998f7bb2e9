import pickle

import numpy as np

from ray_bpe.tokenizer.model import Merge
from ray_bpe.tokenizer.packed import PackedMerges, as_rows


def test_packed_merges_stand_for_a_tuple():
    merges = tuple(Merge(i, i + 1, i + 2, 2**62 + i) for i in range(5000))
    packed = pickle.loads(pickle.dumps(PackedMerges(as_rows(merges))))
    assert packed == merges == tuple(packed) and merges == packed != merges[1:]
    assert (packed[-1], packed[7:2:-2], packed[9:9]) == (merges[-1], merges[7:2:-2], ())
    assert type(packed[3].count) is type(next(iter(packed)).count) is int
    assert PackedMerges(np.empty((0, 4), np.int64)) == ()
