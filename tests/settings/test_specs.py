"""One config file serves every job, and none loses a key that could change its result."""

import json
from typing import get_args

import pytest

import ray_bpe
from ray_bpe.cli import cli
from ray_bpe.errors import ConfigError
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.settings.config import Config, make_spec
from ray_bpe.settings.fields import settings_of
from ray_bpe.settings.specs import CountSpec, EvalSpec, PruneSpec, TokenizeSpec, TrainSpec
from ray_bpe.settings.vocabulary import Preset

OF_SHARDS = """
    tokenizer layout shard_size id_bits no_eos match_specials no_mix keep shuffle validation pack
    total_tokens even_shards chat_field chat_date provenance tokenizer_name
"""
OF_REPORTS = "tokenizers recipes parallel rare_documents min_documents html samples"
OF_REPORTS += " min_lines keep_tokens"
OF_CHECKPOINTS = "checkpoint no_checkpoint"
OF_TOKENS = "added_tokens bos_token eos_token pad_token from_tokenizer like checkpoint_interval"
OF_LEARNING = """
    vocab_size add first_new_id reserved pad_to_multiple specials_first add_bos chat_template unit
    primary_vocab_ratio tie_break initial_alphabet min_frequency max_token_length counts temperature
    hot_pair_window_size superwords_after superwords_regex max_words parity parity_after
    parity_window sentencepiece block only
"""
OF_TRAINING = f"{OF_CHECKPOINTS} {OF_TOKENS} {OF_LEARNING}"
MAY_PASS_OVER = {
    TrainSpec: f"{OF_SHARDS} {OF_REPORTS}",
    CountSpec: f"{OF_SHARDS} {OF_REPORTS} {OF_CHECKPOINTS} {OF_LEARNING}",
    TokenizeSpec: f"{OF_REPORTS} {OF_TRAINING}",
    EvalSpec: f"{OF_SHARDS} {OF_TRAINING} min_documents keep_tokens",
    PruneSpec: f"{OF_SHARDS} {OF_REPORTS} {OF_TRAINING}",
}


@pytest.mark.parametrize("kind", MAY_PASS_OVER, ids=lambda kind: kind.__name__)
def test_each_key_is_taken_refused_or_known_to_change_nothing(kind):
    passed_over = settings_of(Config).keys() - settings_of(kind).keys() - {*kind.cannot_obey}
    assert passed_over - {*MAY_PASS_OVER[kind].split()} == set()


def test_a_key_that_would_be_lost_stops_the_job():
    with pytest.raises(ConfigError, match="counts does not apply to prune"):
        make_spec(PruneSpec, counts="there")


@pytest.mark.parametrize(
    "mix",
    [{"weight": 2}, {"share": 0.5}, {"temperature": 2}],
    ids=lambda mix: str(*mix.items()),
)
def test_tokenize_passes_over_a_mix_only_if_told_to(mix):
    source = {"name": "a", "paths": "a"} | (mix if "temperature" not in mix else {})
    settings = {"sources": [source, {"name": "b", "paths": "b", "weight": 1}]}
    settings["temperature"] = mix.get("temperature")
    make_spec(TokenizeSpec, layout="megatron", **settings)
    settings["layout"] = "parquet"
    with pytest.raises(ConfigError, match=r"--total-tokens.*--no-mix"):
        make_spec(TokenizeSpec, **settings)
    make_spec(TokenizeSpec, total_tokens=9, **settings)
    for kind in TokenizeSpec, TrainSpec:
        make_spec(kind, no_mix=True, **settings)
    make_spec(TokenizeSpec, sources=settings["sources"][1:], temperature=1, layout="parquet")


def test_the_setting_names_every_preset():
    assert get_args(Preset) == tuple(PRESETS)


def test_one_file_serves_every_job(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"inputs": str(corpus), "vocab_size": 400, "output": "tok", "pattern": "qwen2"}
    settings |= {"superwords_after": 380, "eos_token": "</s>", "reserved": 2, "layout": "megatron"}
    (tmp_path / "all.yaml").write_text(json.dumps(settings | {"tokenizer": "tok"}))
    for command in (
        "train",
        "count -o c",
        "tokenize -o s",
        "prune --vocab-size 300 -o p",
        "eval tok",
    ):
        cli.main([*command.split(), "--config", "all.yaml"], standalone_mode=False)
    assert (ray_bpe.load("tok").vocab_size, ray_bpe.load("p").vocab_size) == (400, 300)
    manifest = json.loads((tmp_path / "s/manifest.json").read_text())
    assert manifest["eos_id"] == ray_bpe.load("tok").special_tokens["</s>"]
