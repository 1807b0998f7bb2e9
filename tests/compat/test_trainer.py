"""`BpeTrainer`: worked examples, and what it does differently from ffbpe."""

import pickle

import pytest

from ray_bpe import BpeModel, BpeTrainer, PreTokenizer
from ray_bpe.bpe.core.coordinator import Coordinator
from ray_bpe.compat import trainer as trainer_module
from ray_bpe.errors import ConfigError, InputError

import naive


def trainer_of(words, specials=(), **options):
    trainer = BpeTrainer(specials, **options)
    trainer.add_words(words)
    return trainer


def learned(trainer, first=256):
    return [token.decode() for token in list(trainer.vocab)[first:]]


@pytest.fixture(scope="module")
def real_words(real_documents):
    return PreTokenizer([]).get_words("".join(real_documents[:10]))


@pytest.fixture
def rounds(monkeypatch):
    """The statistics of each round that is run."""
    seen, run = [], Coordinator.round

    def recorded(self, request):
        result = run(self, request)
        seen.append(result.stats)
        return result

    monkeypatch.setattr(Coordinator, "round", recorded)
    return seen


TIED = {"ab": 1, "ba": 1, " c": 1}
MIXED = {"ab": 2, "中文": 2, "é": 1}
UNICODE = {"unit": "unicode"}


@pytest.mark.parametrize(
    ("words", "options", "size", "expected"),
    [
        ({"aaa": 2, "bc": 3}, {}, 300, ["aa", "bc", "aaa"]),
        (TIED, {}, 259, [" c", "ab", "ba"]),
        (TIED, {"initial_alphabet": "byte_level"}, 259, ["ab", "ba", " c"]),
        (TIED, {"tie_break": "largest_content"}, 259, ["ba", "ab", " c"]),
        (MIXED, UNICODE, 260, ["中", "文", "中文", "ab"]),
        (MIXED, UNICODE | {"tie_break": "largest_content"}, 260, ["文", "中", "中文", "ab"]),
        ({"ab": 5, "cd": 2, "é": 2, "ñ": 1}, UNICODE | {"bigram_cutoff_freq": 3}, 300, ["ab", "é"]),
        ({"the": 2**32 + 1, "xy": 9}, {}, 300, ["he", "the", "xy"]),
        ([("ab", 2), ("cd", 3), ("ab", 2)], {}, 300, ["ab", "cd"]),
        ({"ab": 0, "é": 0, "": 4, "cd": 1}, UNICODE, 300, ["cd"]),
        ({}, UNICODE | {"parallel_merge_min_occurs_in": 0}, 300, []),
    ],
)
def test_worked_examples(words, options, size, expected):
    trainer = trainer_of(words, **options)
    trainer.train(size)
    assert learned(trainer) == expected


def test_a_character_without_a_token_encodes_as_bytes():
    trainer = trainer_of(MIXED, ["<s>"], unit="unicode")
    trainer.train(261)
    assert trainer.validate_model().encode("中文é<s>") == [259, 196, 170, 0]


def test_fallback_tokens_take_the_last_ids_but_rank_by_count():
    trainer = trainer_of({"abc": 3, "de": 1, "中": 2, "丁": 2}, unit="unicode")
    trainer.train_with_bbpe_fallback(260, primary_vocab_ratio=0.5)
    model = trainer.validate_model()
    assert [merge[2:] for merge in model.merges] == [(259, 4), (256, 3), (257, 3), (258, 1)]
    assert model.encode("中") == [259, 173]


def test_words_add_up_until_they_are_trained_on():
    trainer = trainer_of({"ab": 2, "cd": 3, "<s>": 9}, ["<s>"])
    trainer.init_training()
    trainer.add_words({"ab": 2})
    assert (trainer.step(), trainer.last_merge_freq) == (258, 4)
    trainer.add_words({"xy": 1})
    trainer.add_words({"xy": 1, "yz": 1})
    assert (trainer.step(), trainer.last_merge_freq) == (259, 2)
    trainer.train(300)
    assert learned(trainer, 257) == ["ab", "xy", "yz"]


def test_a_word_counter_replaces_the_words_and_is_emptied():
    counter = PreTokenizer([]).word_counter()
    counter.add_batch(["xy", "END"])
    trainer = trainer_of({"ab": 5}, ["END"])
    trainer.add_word_counter(counter)
    trainer.train(300)
    assert (learned(trainer, 257), counter.words()) == (["xy"], {})


@pytest.mark.parametrize(
    ("words", "error", "cause"),
    [
        ({"xy": 9, "cd": -1}, InputError, "'cd' counts -1"),
        ({"xy": 2**63}, InputError, "64 bits"),
        ({"xyz": 2**62}, InputError, "64 bits"),
        ({"xy": 2**62 - 1}, InputError, "64 bits"),
        ({"x\ud800": 1}, InputError, "surrogate"),
        ({"xy": 1.5}, TypeError, "integer"),
        ({b"xy": 1}, TypeError, "bytes"),
        (["xyz"], TypeError, "pairs"),
    ],
)
def test_bad_words_are_refused_and_change_nothing(words, error, cause):
    trainer = trainer_of({"ab": 1})
    with pytest.raises(error, match=cause):
        trainer.add_words(words)
    trainer.train(300)
    assert learned(trainer) == ["ab"]


def test_the_largest_total_is_exact():
    trainer = trainer_of({"ab": 2**62 - 1})
    trainer.train(300)
    assert trainer.last_merge_freq == 2**62 - 1


@pytest.mark.parametrize(
    "options",
    [
        {"unit": "char"},
        {"initial_alphabet": ""},
        {"tie_break": "first_seen"},
        {"hot_pair_window_size": 0},
        {"bigram_cutoff_freq": 0},
        {"parallel_merge_min_occurs_in": -1},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        BpeTrainer([], **options)


@pytest.mark.parametrize(
    ("unit", "ratio"), [("byte", 0.5), ("unicode", 1.1), ("unicode", float("nan"))]
)
def test_fallback_needs_characters_and_a_share(unit, ratio):
    with pytest.raises(ConfigError):
        trainer_of(MIXED, unit=unit).train_with_bbpe_fallback(260, primary_vocab_ratio=ratio)


def test_bad_special_tokens_are_refused():
    with pytest.raises(TypeError, match="list"):
        BpeTrainer("<s>")
    with pytest.raises(ConfigError, match="empty"):
        BpeTrainer([""])
    for specials in (["<s>", "<s>"], ["a"]):
        with pytest.raises(ValueError, match="duplicate"):
            BpeTrainer(specials).validate_model()


@pytest.mark.parametrize("specials", [["<a>", "<a>b"], ["<a>b", "<a>"]])
def test_the_longer_special_token_wins(specials):
    assert BpeTrainer(specials).validate_model().encode("<a>b") == [specials.index("<a>b")]


def test_steps_share_their_rounds(real_words, rounds):
    stepped, trained = trainer_of(real_words), trainer_of(real_words)
    stepped.init_training()
    assert [stepped.step() for _ in range(2000)] == list(range(257, 2257))
    assert len(rounds) < 15
    trained.train(2256)
    assert stepped.vocab == trained.vocab


def test_the_window_bounds_what_is_resident_and_its_statistics_are_measured(real_words, rounds):
    assert trainer_of(real_words).hot_pair_window_stats is None
    measured = []
    for size in (8, 256):
        rounds.clear()
        trainer = trainer_of(real_words, hot_pair_window_size=size)
        assert set(trainer.hot_pair_window_stats.values()) == {0}
        trainer.train(500)
        hot = [stats.hot_pairs for stats in rounds]
        assert trainer.hot_pair_window_stats == {
            "hydration_scans": len(rounds),
            "hydrated_word_entries": len(rounds) * len(real_words),
            "batch_prunes": len(rounds) - 1,
            "prune_evictions": sum(hot[:-1]),
            "peak_resident_pairs": max(hot),
            "resident_pairs": hot[-1],
            "occurrence_capacity": rounds[-1].window_symbols,
        }
        assert size <= max(hot) <= 3 * size
        measured.append((len(rounds), trainer.vocab))
    assert measured[0][0] > 5 * measured[1][0]
    assert measured[0][1] == measured[1][1]


@pytest.mark.parametrize(("threshold", "expected"), [(None, 1), (4, 1), (3, 5)])
def test_threads_start_at_the_threshold(threshold, expected, monkeypatch):
    counts, shards = [], trainer_module.shards_of
    monkeypatch.setattr("ray_bpe.compat.trainer.usable_cpus", lambda: 5)
    monkeypatch.setattr(
        trainer_module, "shards_of", lambda words, n: counts.append(n) or shards(words, n)
    )
    trainer = trainer_of(TIED, parallel_merge_min_occurs_in=threshold)
    trainer.train(300)
    assert counts == [expected]
    merges = naive.train({word.encode(): n for word, n in TIED.items()}, 9)
    assert list(trainer.vocab)[256:] == [left + right for left, right, _ in merges]


def test_a_model_is_a_snapshot():
    trainer = trainer_of({"a b": 1})
    trainer.train(257)
    model = pickle.loads(pickle.dumps(trainer.validate_model()))
    trainer.train(258)
    assert isinstance(model, BpeModel)
    assert (model.vocab_size, model.last_merge_freq) == (257, 1)
    with pytest.raises(AttributeError):
        model.vocab = {}


def test_an_encoder_takes_the_pattern_of_the_words():
    trainer = trainer_of(PreTokenizer([], pat_str=".+").get_words("a b"))
    trainer.train(300)
    model = trainer.validate_model()
    assert (model.encode("a b"), model.encoder(pat_str=".+").encode("a b")) == ([97, 256], [257])
