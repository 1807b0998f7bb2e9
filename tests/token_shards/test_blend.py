"""Mixes: as a blend that Megatron-Core reads, and written out."""

import json
from collections import Counter
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from ray_bpe.errors import ConfigError

from helpers import unavailable
from shard_readers import manifest_of, read_documents, read_shards, tokenize, write_jsonl

pytestmark = pytest.mark.usefixtures("small_pieces")
SHARES = {"a": 0.5, "b": 0.35, "c": 0.15}


@pytest.fixture
def by_source(texts):
    return {"a": texts[:60], "b": texts[60:200], "c": texts[200:]}


@pytest.fixture
def run(small, by_source, tmp_path):
    def run(key="share", values=SHARES, output="o", **settings):
        sources = [
            {"name": name, "paths": write_jsonl(tmp_path / f"{name}.jsonl", own), key: values[name]}
            for name, own in by_source.items()
        ]
        tokenize(small, None, tmp_path / output, sources=sources, shard_size="24kB", **settings)
        return tmp_path / output

    return run


def shares_in(blend, folder):
    sources = {str(folder / s["name"]): s["source"] for s in manifest_of(folder)["shards"]}
    shares, words = Counter(), blend.read_text().split()
    for weight, prefix in zip(words[::2], words[1::2], strict=True):
        shares[sources[prefix]] += float(weight)
    return shares


@pytest.mark.parametrize("temperature", [None, 2])
def test_a_blend_follows_weights_and_the_temperature(temperature, run, by_source, expected):
    weights = {"a": 3, "b": 0, "c": 0.5}
    output = run("weight", weights, temperature=temperature)
    assert read_documents(output) == expected(by_source["a"] + by_source["c"])
    sizes = {name: weights[name] * sum(map(len, expected(by_source[name]))) for name in "ac"}
    sizes = {name: size ** (1 / (temperature or 1)) for name, size in sizes.items()}
    wanted = {name: size / sum(sizes.values()) for name, size in sizes.items()}
    assert shares_in(output / "blend.txt", output) == pytest.approx(wanted)


def test_total_tokens_samples_and_repeats_to_each_share(run, by_source, expected):
    output = run(total_tokens="0.06M", validation=0.1, layout="parquet")
    copies = Counter(map(tuple, read_documents(output, "train")))
    held_out = read_documents(output, "validation")
    assert not copies.keys() & set(map(tuple, held_out)) and len(held_out) > 30
    sources = manifest_of(output)["sources"]
    for name, share in SHARES.items():
        own = [tuple(ids) for ids in expected(by_source[name]) if ids not in held_out]
        tokens = sum(len(ids) * copies[ids] for ids in own)
        assert 0 <= tokens - share * 60_000 < max(map(len, own))
        epochs = tokens / sum(map(len, own))
        assert (sources[name]["share"], sources[name]["epochs"]) == (share, epochs)
        assert {copies[ids] for ids in own} == {int(epochs), int(epochs) + 1}
    assert sources["a"]["epochs"] > 2 > 1 > sources["c"]["epochs"]
    of_a = expected(by_source["a"])
    for shard in read_shards(output, "train"):
        assert 0.3 < sum(ids in of_a for ids in shard) / len(shard) < 0.7


def test_a_folder_that_no_blend_can_name_is_refused(run):
    with pytest.raises(ConfigError, match="whitespace"):
        run(output="my shards")


@pytest.mark.filterwarnings("ignore")
def test_megatron_reads_a_shuffled_blend_and_its_validation_set(run, monkeypatch):
    if not find_spec("megatron"):
        unavailable("Megatron-Core is missing: pip install --group consumers")
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)  # so no process group is needed
    manifest = manifest_of(output := run(shuffle=True, validation=0.1))
    shards = dict(zip((s["name"] for s in manifest["shards"]), read_shards(output), strict=True))
    sources = {shard["name"]: shard["source"] for shard in manifest["shards"]}
    tokenizer = SimpleNamespace(eod=manifest["eos_id"], vocab_size=600, unique_identifiers={})

    def build(sizes, **blend):
        flags = dict.fromkeys(
            ["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], False
        )
        settings = {"random_seed": 1, "sequence_length": 32, "tokenizer": tokenizer}
        config = GPTDatasetConfig(**settings, **flags, **blend)
        return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()

    lists = json.loads((output / "blend.json").read_text())
    blends = [get_blend_from_list(lists[split]) for split in ("train", "valid", "test")]
    train, valid, _ = build([400, 200, 0], blend_per_split=blends)
    for dataset, folder in (train, "train/"), (valid, "validation/"):
        drawn = Counter()
        for sample in map(dataset.__getitem__, range(len(dataset))):
            path = dataset.datasets[sample["dataset_id"]].dataset_path
            name = path.removeprefix(f"{output}/")
            assert name.startswith(folder)
            drawn[sources[name]] += 1 / len(dataset)
            pieces = "".join(map(chr, sample["tokens"].tolist())).split(chr(tokenizer.eod))
            assert any(max(pieces, key=len) in "".join(map(chr, ids)) for ids in shards[name])
        assert drawn == pytest.approx(SHARES, abs=0.02)
    # As --data-args-path reads it, with --split applied to each shard.
    blend = get_blend_from_list((output / "train/blend.txt").read_text().split())
    assert all(len(each) >= 20 for each in build([20, 20, 0], blend=blend, split="90,10,0")[:2])
    # It would take the indices that it has left there for those of any later shards.
    assert list(output.glob("train/*/cache/*/*.npy"))
    assert not list(run(shuffle=True, validation=0.1, seed=1, overwrite=True).rglob("*.npy"))
