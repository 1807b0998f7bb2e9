"""The examples in configs/ load, and their commands are true."""

import pytest

from ray_bpe.counts.mix import check_shares
from ray_bpe.jobs.goal import Goal
from ray_bpe.jobs.job_package import check_portable
from ray_bpe.settings.config import make_spec
from ray_bpe.settings.specs import TrainSpec

from helpers import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_example_is_a_whole_run(path):
    config, text = make_spec(TrainSpec, path), path.read_text("utf-8")
    assert config.all_sources() and config.vocab_size and config.output
    Goal.of(config)
    check_shares(config.sources, [source.name for source in config.all_sources()])
    assert f"--config configs/{path.name}\n" in text
    if "ray-bpe submit" in text:
        check_portable(config)
