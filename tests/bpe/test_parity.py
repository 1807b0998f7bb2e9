"""Whole runs of parity-aware training."""

import json
import random
import shutil
from collections import Counter

import pytest

import ray_bpe
from ray_bpe.bpe import rounds
from ray_bpe.errors import ConfigError
from ray_bpe.formats.vocabulary import spell
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.storage.location import Location

import naive
from helpers import ROOT, run_cli, run_record, spelled, tokenizer_files

LETTERS = {"en": "etaoins", "ru": "оеаинтa", "ja": "のにはをe"}
RATIOS = {"en": 1, "ru": 1.5, "ja": 2}
MERGES = 80


def text_in(language, words, seed):
    rng = random.Random(seed)
    lexicon = ["".join(rng.choices(LETTERS[language], k=rng.randint(1, 5))) for _ in range(150)]
    return " ".join(rng.choices(lexicon, [1 / rank for rank in range(1, 151)], k=words))


TEXTS = {name: text_in(name, 3000 // (i + 1) ** 2, i) for i, name in enumerate(LETTERS)}
PARALLEL = {name: text_in(name, 100, i) for i, name in enumerate(LETTERS)}


def expected(by_ratio=False, weights=(1, 1, 1), **settings):
    texts, parallel = (
        [naive.count([text], PRESETS["gpt2"].steps[0]) for text in some.values()]
        for some in (TEXTS, PARALLEL)
    )
    texts = [{w: n * k for w, n in text.items()} for text, k in zip(texts, weights, strict=True)]
    measure = {"ratios": list(RATIOS.values())} if by_ratio else {"parallel": parallel}
    merges, picks, _ = naive.parity(texts, MERGES, **measure, **settings)
    return merges, {name: Counter(picks)[i] for i, name in enumerate(LETTERS)}


@pytest.fixture
def settings(tmp_path):
    sources = []
    for name in LETTERS:
        (text := tmp_path / f"{name}.txt").write_text(TEXTS[name], "utf-8")
        (parallel := tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": PARALLEL[name]}))
        sources.append({"name": name, "paths": str(text), "parity_text": str(parallel)})
    output = str(tmp_path / "out")
    return {"sources": sources, "parity": True, "vocab_size": 257 + MERGES, "output": output}


def by_ratio(settings):
    for source in settings["sources"]:
        source |= {"parity_text": None, "parity_ratio": RATIOS[source["name"]]}


def result_of(settings, **more):
    tokenizer = ray_bpe.train(**settings | more)
    return spelled(tokenizer), run_record(settings["output"])["parity_merges"]


@pytest.mark.parametrize("is_by_ratio", [False, True])
@pytest.mark.parametrize(
    "running", [{"workers": 1}, {"workers": 3, "worker_memory": "100kB", "no_checkpoint": True}]
)
def test_a_run_equals_the_naive_loop(is_by_ratio, running, settings):
    if is_by_ratio:
        by_ratio(settings)
    settings["sources"][2]["weight"] = 7
    more = {"parity_after": 10, "parity_window": 9, "initial_alphabet": "byte_level"}
    naively = expected(is_by_ratio, (1, 1, 7), after=10, window=9, spell=spell)
    assert result_of(settings, **more, **running) == naively


def test_the_commands_train_from_stored_counts(settings, tmp_path):
    from tokenizers import Tokenizer

    (config := tmp_path / "run.yaml").write_text(json.dumps(settings))
    ray_bpe.count(config=config, output=tmp_path / "counts")
    for source in settings["sources"]:
        (tmp_path / source.pop("paths")).unlink()
    config.write_text(json.dumps(settings))
    run_cli("train", "--config", config, "--counts", tmp_path / "counts", "--parity-window")
    ours = ray_bpe.load(tmp_path / "out")
    assert (spelled(ours), run_record(tmp_path / "out")["parity_merges"]) == expected(window=100)
    theirs = Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
    assert all(theirs.encode(text).ids == ours.encode(text) for text in PARALLEL.values())


def test_each_size_has_its_own_tally(settings, tmp_path):
    ray_bpe.train(**settings | {"vocab_size": [262, 300, 257 + MERGES]}, parity_after=10)
    tallies = [run_record(tmp_path / f"out/{size}")["parity_merges"] for size in (262, 300, 337)]
    assert [sum(tally.values()) for tally in tallies] == [0, 33, MERGES - 10]
    assert tallies[-1] == expected(after=10)[1]


def test_lost_workers_and_an_interruption_change_nothing(settings, sabotage, caplog):
    by_ratio(settings)
    settings |= {"parity_window": 9, "hot_pair_window_size": 8, "workers": 2}
    sabotage({40: "run"})
    with pytest.raises(ZeroDivisionError):
        ray_bpe.train(**settings)
    sabotage({9: "worker", 30: "coordinator"})
    with caplog.at_level("INFO", "ray_bpe"):
        assert result_of(settings) == expected(True, window=9)
    assert "merges learned already" in caplog.text
    assert run_record(settings["output"])["workers_lost"] == 2


def test_a_stored_log_of_turns_resumes(settings, tmp_path, monkeypatch):
    """The fixture holds the first 40 merges of this run. Never make it again."""
    stored = ROOT / "tests/fixtures/parity-merges-v1.json"
    read = rounds.read_merges
    assert len(read(Location.of(stored)).turns) == 40

    def planted(file):
        (tmp_path / "out.checkpoint/merges").mkdir()
        shutil.copy(stored, file.path)
        return read(file)

    monkeypatch.setattr(rounds, "read_merges", planted)
    assert result_of(settings, parity_window=9) == expected(window=9)
    assert sum(r["merges"] for r in run_record(tmp_path / "out")["round_details"]) == MERGES - 40


def test_another_parallel_text_or_order_is_another_result(settings, tmp_path):
    ray_bpe.train(**settings)
    with pytest.raises(ConfigError, match="holds another tokenizer"):
        ray_bpe.train(**settings | {"sources": settings["sources"][::-1]})
    (tmp_path / "ja.jsonl").write_text('{"text": "の"}')
    with pytest.raises(ConfigError, match="holds another tokenizer"):
        ray_bpe.train(**settings)


@pytest.mark.parametrize(
    ("more", "last_source", "message"),
    [
        ({"superwords_after": 300}, {}, "parity cannot be used with superwords_after"),
        ({"unit": "unicode"}, {}, "parity cannot be used with the unit 'unicode'"),
        ({"from_tokenizer": "old"}, {}, "parity cannot be used with --from"),
        ({"tie_break": "smallest_pair_id"}, {}, "drop tie_break"),
        ({"parity": False}, {}, "'en' has parity_text: set parity too"),
        ({"parity": False, "parity_after": 5}, {}, "parity_after is for parity"),
        ({"sources": None, "inputs": "a.txt"}, {}, "list sources"),
        ({}, {"parity_ratio": 2}, "'ja' needs either parity_text or parity_ratio"),
        ({}, {"parity_text": None}, "'ja' needs either parity_text or parity_ratio"),
        ({}, {"parity_text": None, "parity_ratio": 2}, "'ja' has parity_ratio, and 'en' has not"),
        ({}, {"parity_text": "absent.txt"}, "absent.txt"),
    ],
)
def test_what_is_not_supported_is_refused_before_any_work(
    more, last_source, message, settings, tmp_path
):
    settings["sources"][-1] |= last_source
    with pytest.raises(ray_bpe.RayBpeError, match=message):
        ray_bpe.train(**settings | more)
    assert {file.name for file in tmp_path.glob("out*/*")} <= {"_status.json"}


def test_stored_counts_that_are_no_language_are_refused(settings, tmp_path):
    (other := tmp_path / "other.txt").write_text("more")
    ray_bpe.count(inputs=other, output=tmp_path / "counts")
    with pytest.raises(ConfigError, match="stored counts of 'default' are none"):
        ray_bpe.train(**settings, counts=tmp_path / "counts")


def test_both_methods_give_the_same_files_on_ray(settings, cluster, tmp_path):
    superwords = {"inputs": tmp_path / "en.txt", "vocab_size": 330, "superwords_after": 300}
    for name, run in {"parity": settings | {"parity_after": 5}, "superwords": superwords}.items():
        here, there = tmp_path / name, tmp_path / f"{name}-on-ray"
        ray_bpe.train(**run | {"output": here})
        ray_bpe.train(**run | {"output": there}, address=cluster.address, workers=2)
        assert tokenizer_files(there) == tokenizer_files(here)


def test_a_filter_on_the_corpus_leaves_the_parallel_texts_whole(tmp_path):
    sources = []
    for name, text in TEXTS.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": text, "score": 5}))
        (tmp_path / f"{name}.txt").write_text(PARALLEL[name], "utf-8")
        paths = {"paths": tmp_path / f"{name}.jsonl", "parity_text": tmp_path / f"{name}.txt"}
        sources.append({"name": name, **paths})
    settings = {"sources": sources, "parity": True, "vocab_size": 300}
    filtered = ray_bpe.train(where={"score": {"min": 3}}, **settings)
    assert filtered.merges == ray_bpe.train(**settings).merges
    with pytest.raises(ConfigError, match="leaves no room for parity"):
        ray_bpe.train(parity_after=100, **settings)


def test_superwords_refuse_counts_of_a_corpus_that_has_changed(tmp_path):
    (path := tmp_path / "corpus.txt").write_text(TEXTS["en"])
    ray_bpe.count(inputs=path, output=tmp_path / "counts")
    settings = {"counts": tmp_path / "counts", "vocab_size": 300, "superwords_after": 280}
    assert ray_bpe.train(path, **settings).vocab_size == 300
    path.write_text(PARALLEL["en"])
    with pytest.raises(ConfigError, match=r"no longer match its files .*corpus\.txt changed"):
        ray_bpe.train(path, **settings)
