"""On a cluster, each node may have its own copy of a local input. Only an equal one is read."""

import gzip
import os
import pickle
import shutil
from functools import partial

import pytest

from ray_bpe.corpus.listing import list_files
from ray_bpe.errors import ChangedFileError
from ray_bpe.storage import copies
from ray_bpe.storage.streams import read_listed, read_whole

from helpers import run_cli, running_cluster, tokenizer_files


def sent_to_workers(folder):
    with copies.gathering_originals(True) as originals:
        files = list_files([str(folder)], {})
        originals.sample()
    return originals, files, pickle.loads(pickle.dumps(files))


def replace(path, data, keeps_time):
    """Put another file at a path, as another node has."""
    (other := path.with_name("other")).write_bytes(data)
    shutil.copystat(path, other) if keeps_time else os.utime(other, (1, 1))
    other.replace(path)


def is_taken(file):
    refusals = 0
    for read in partial(read_whole, file.location), partial(read_listed, file.location, file.size):
        try:
            read(file.stamp)
        except ChangedFileError as error:
            assert "give every node the same copy" in str(error)
            refusals += 1
    assert refusals != 1
    return not refusals


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize("keeps_time", [True, False])
def test_in_a_small_corpus_any_other_byte_is_noticed(keeps_time, tmp_path, rng):
    for size in 1, 8191, 8193, 200_001, 5_000_003:
        (path := tmp_path / "a.txt").write_bytes(data := rng.randbytes(size).hex()[:size].encode())
        *_, (file,) = sent_to_workers(path)
        assert file.stamp == str(path.stat().st_mtime)
        for other in (data + b" ", *(flipped(data, rng.randrange(size)) for _ in range(3)), data):
            replace(path, other, keeps_time)
            assert is_taken(file) == (other == data)


def test_a_large_corpus_is_sampled(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(copies, "SAMPLE_BYTES", 800_000)
    data, read = rng.randbytes(1_000_000).hex().encode(), []
    (tmp_path / "a.txt").write_bytes(data)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(data, 0, mtime=0))
    monkeypatch.setattr(os, "pread", lambda *a, pread=os.pread: read.append(a[1]) or pread(*a))
    originals, _held, (text, packed) = sent_to_workers(tmp_path)
    assert is_taken(text) and is_taken(packed)  # on the driver's own disk, with no more samples
    assert sum(read) == pytest.approx(800_000, abs=100)
    originals.check()

    for start in range(0, len(data) - 400_000, 100_000):
        replace(tmp_path / "a.txt", data[:start] + bytes(400_000) + data[start + 400_000 :], True)
        assert not is_taken(text)
    replace(tmp_path / "b.txt.gz", gzip.compress(flipped(data, 100_000), 0, mtime=0), True)
    assert not is_taken(packed)

    # What the sample misses on a disk that all share, the driver sees by the time.
    replace(tmp_path / "a.txt", flipped(data, 100_000), keeps_time=False)
    with pytest.raises(ChangedFileError, match=r"a\.txt was changed"):
        originals.check()


def test_on_ray(corpus, clean_files, tmp_path, monkeypatch):
    """Each process sees its own working folder at this path, as each node sees its own disk."""
    (tmp_path / "node").mkdir()
    ours, theirs = (shutil.copy(corpus, folder) for folder in (tmp_path, tmp_path / "node"))
    monkeypatch.chdir(tmp_path / "node")
    with running_cluster(num_cpus=1) as cluster:
        command = ["train", f"/proc/self/cwd/{corpus.name}", "--vocab-size", 500, "--no-checkpoint"]
        command += ["--address", cluster.address, "--output"]
        os.utime(theirs, (1, 1))
        run_cli(*command, tmp_path / "equal", cwd=tmp_path)
        assert tokenizer_files(tmp_path / "equal") == clean_files
        (tmp_path / "node" / corpus.name).write_bytes(
            corpus.read_bytes().replace(b"def", b"fed", 1)
        )
        shutil.copystat(ours, theirs)
        result = run_cli(*command, tmp_path / "other", cwd=tmp_path, code=75)
    assert "is not the file that the driver listed" in result.stderr.splitlines()[-1]
    assert not (tmp_path / "other/model.json").exists()
