import os
import random
from pathlib import Path

import pytest

import ray_bpe
from ray_bpe.runtime.threads import ThreadEngine

import loopback
from helpers import END, running_cluster, tokenizer_files

loopback.apply()


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that each test has its own repeatable cases.

    Set RAY_BPE_SEED for other cases.
    """
    return random.Random(request.node.name + os.environ.get("RAY_BPE_SEED", ""))


@pytest.fixture(scope="session")
def real_documents():
    """Real English and code with no download: the first modules of the standard library."""
    folder = Path(random.__file__).parent
    return [path.read_text("utf-8") for path in sorted(folder.glob("*.py"))[:25]]


@pytest.fixture(scope="session")
def corpus(real_documents, tmp_path_factory):
    """Those documents as one text file of about a megabyte. Do not change it."""
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text(END.join(real_documents), "utf-8")
    return path


@pytest.fixture(scope="session")
def clean_files(corpus, tmp_path_factory):
    """The files of an undisturbed run on `corpus`, at 500 tokens."""
    output = tmp_path_factory.mktemp("clean") / "out"
    ray_bpe.train(corpus, vocab_size=500, output=output, workers=1, no_checkpoint=True)
    return tokenizer_files(output)


@pytest.fixture(scope="module")
def cluster():
    """A Ray head with three CPUs, whose workers can import the modules of this folder."""
    with running_cluster(num_cpus=3) as cluster:
        yield cluster


@pytest.fixture
def started(monkeypatch):
    """All workers, in the order of their starts."""
    workers, start = [], ThreadEngine.start_worker
    monkeypatch.setattr(
        ThreadEngine, "start_worker", lambda *args: workers.append(start(*args)) or workers[-1]
    )
    return workers


@pytest.fixture(autouse=True)
def small_counts_take_several_shards(monkeypatch):
    """Otherwise nearly every test would merge on one."""
    monkeypatch.setattr("ray_bpe.bpe.assignment._BYTES_FOR_ONE_SHARD", 1)
