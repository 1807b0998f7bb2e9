"""A temperature gives each source a share in proportion to a power of its size."""

import pytest

import ray_bpe
from ray_bpe.counts.mix import multipliers
from ray_bpe.settings.inputs import Source

from helpers import run_record


def shares(sources, sizes, temperature):
    found = multipliers(sources, sizes, temperature)
    total = sum(found[name] * size for name, size in sizes.items())
    return [found[name] * size / total for name, size in sizes.items()]


@pytest.mark.parametrize("temperature", [0.5, 1, 1 / 0.3, 5, 1e9])
def test_shares_follow_the_formula(temperature, rng):
    sizes = {f"l{i}": int(10 ** rng.uniform(6, 11)) for i in range(100 if temperature > 1 else 3)}
    powers = [size ** (1 / temperature) for size in sizes.values()]
    expected = [power / sum(powers) for power in powers]
    assert shares([], sizes, temperature) == pytest.approx(expected, rel=0.002)


def test_a_share_stays_and_a_weight_counts_as_more_data():
    sources = [Source(name="code", share=0.4), Source(name="small", weight=4)]
    sizes = {"code": 77, "small": 100, "large": 1600}
    assert shares(sources, sizes, 2) == pytest.approx([0.4, 0.2, 0.4], rel=0.002)


def test_a_run_uses_it_and_knows_when_it_changes(tmp_path):
    (tmp_path / "a.txt").write_text("ab\n" * 400 + "ef\n" * 500)
    (tmp_path / "b.txt").write_text("cd\n" * 100)
    sources = [{"name": name, "paths": tmp_path / f"{name}.txt"} for name in "ab"]
    settings = {"sources": sources, "vocab_size": 258, "output": tmp_path / "out"}
    assert b"ef" in ray_bpe.train(temperature=2, **settings).vocab
    facts = run_record(tmp_path / "out")["sources"]
    assert (facts["a"]["share"], facts["b"]["multiplier"]) == (0.75, 3)
    with pytest.raises(ray_bpe.RayBpeError, match="overwrite"):
        ray_bpe.train(temperature=100, **settings)
    assert b"cd" in ray_bpe.train(temperature=100, overwrite=True, **settings).vocab
    with pytest.raises(ray_bpe.RayBpeError, match="needs two sources without a share"):
        ray_bpe.train([tmp_path / "a.txt", tmp_path / "b.txt"], temperature=2, vocab_size=258)
    with pytest.raises(ray_bpe.RayBpeError, match=r"for the exponent 0\.3 give 3\.33"):
        ray_bpe.train(temperature=0.3, **settings)
