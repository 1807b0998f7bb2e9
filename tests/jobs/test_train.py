"""Whole runs on threads."""

import json

import ffbpe
import pytest
import rustbpe
import tokenizers

import ray_bpe
from ray_bpe import RayBpeError
from ray_bpe.formats.vocabulary import unspell

import naive
from helpers import END, run_record, spelled, tokenizer_files
from texts import PATTERNS, hard_text


def pairs(tokenizer):
    return [(left, right) for left, right, _ in spelled(tokenizer)]


@pytest.fixture
def text_file(tmp_path):
    def write(text, name="text.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", PATTERNS)
def test_a_run_equals_the_textbook(name, text_file, rng):
    text = END.join(hard_text(rng, 60) for _ in range(30))
    tie_break = rng.choice(["smallest_pair_id", "largest_content"])
    found = ray_bpe.train(
        text_file(text), vocab_size=330, pattern=name, tie_break=tie_break, split_size=99, workers=3
    )
    assert spelled(found) == naive.train(naive.count([text], PATTERNS[name], [END]), 73, tie_break)
    assert found.special_tokens == {END: 329}


def test_merges_equal_hugging_faces(corpus, real_documents):
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.pre_tokenizer = level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=level.alphabet(), show_progress=False
    )
    theirs.train_from_iterator(real_documents, trainer)
    merges = json.loads(theirs.to_str())["model"]["merges"]
    ours = ray_bpe.train(corpus, vocab_size=3001, initial_alphabet="byte_level")
    assert pairs(ours) == [(unspell(left), unspell(right)) for left, right in merges]


@pytest.mark.parametrize("name", ["gpt2", "nanochat"])
def test_tokens_equal_rustbpes(name, corpus, real_documents):
    theirs = rustbpe.Tokenizer()
    theirs.train_from_iterator(iter(real_documents), 3000, pattern=PATTERNS[name])
    expected = {bytes(token): i for token, i in theirs.get_mergeable_ranks()}
    ours = ray_bpe.train(corpus, vocab_size=3001, pattern=name)
    assert ours.vocab == expected | {END.encode(): 3000}


@pytest.mark.parametrize("tie_break", ["smallest_pair_id", "largest_content"])
def test_tokens_equal_ffbpes(tie_break, corpus):
    theirs = ffbpe.BpeTrainer([END], tie_break=tie_break)
    theirs.add_words(ffbpe.PreTokenizer([END]).get_words_from_file(corpus))
    theirs.train(3000)
    ours = ray_bpe.train(corpus, vocab_size=3000, tie_break=tie_break)
    assert list(ours.vocab)[:-1] == sorted(theirs.vocab, key=theirs.vocab.get)[1:]


def test_workers_splits_windows_and_order_change_no_file(text_file, tmp_path, rng):
    documents = ["low", "lower", "newest", "widest", "slow", "west", "rest"]
    results = []
    for workers in (1, 2, 3, 8):
        rng.shuffle(documents)
        inputs = [text_file(text, f"{workers}-{i}.txt") for i, text in enumerate(documents)]
        output = tmp_path / f"out{workers}"
        ray_bpe.train(
            inputs,
            vocab_size=270,
            output=output,
            workers=workers,
            split_size=workers,
            hot_pair_window_size=workers,
        )
        results.append(tokenizer_files(output))
    assert all(files == results[0] for files in results)
    assert {"tokenizer.json", "vocab.json", "merges.txt", "tokenizer.tiktoken"} < set(results[0])


def test_nothing_merges_across_or_within_a_special_token(text_file, caplog):
    found = ray_bpe.train(text_file(f"x{END}y{END}" * 3), vocab_size=300)
    assert (found.merges, found.vocab_size) == ([], 257)
    assert "257 tokens and not 300: the corpus has no pair left" in caplog.text


def test_min_frequency_and_max_token_length(text_file, caplog):
    path = text_file(END.join(["abcd"] * 3 + ["abc"] * 2 + ["xy"]))
    found = ray_bpe.train(path, vocab_size=300, min_frequency=2, max_token_length=3)
    assert pairs(found) == [(b"a", b"b"), (b"ab", b"c")]
    assert "within min_frequency 2 and max_token_length 3" in caplog.text


@pytest.mark.parametrize("ratio", [None, 0, 0.4, 0.9])
@pytest.mark.parametrize("cutoff", [None, 4])
def test_unicode_units_equal_the_library_trainer(ratio, cutoff, text_file, tmp_path, rng):
    letters = [*"abcé中文", *map(chr, range(0x4E00, 0x4E40))]
    odds = [1 / rank for rank in range(1, len(letters) + 1)]
    text = " ".join("".join(rng.choices(letters, odds, k=rng.randint(1, 5))) for _ in range(300))
    trainer = ray_bpe.BpeTrainer([END], unit="unicode", bigram_cutoff_freq=cutoff)
    trainer.add_words(ray_bpe.PreTokenizer([END]).get_words(text))
    trainer.train_with_bbpe_fallback(330, primary_vocab_ratio=1 if ratio is None else ratio)
    expected = trainer.validate_model()
    settings = {"unit": "unicode", "primary_vocab_ratio": ratio, "min_frequency": cutoff}
    path, output = text_file(text), tmp_path / "out"
    for _ in ("afresh", "resumed"):
        ray_bpe.train(
            path,
            vocab_size=330,
            output=output,
            overwrite=True,
            workers=3,
            split_size=99,
            **settings,
        )
        found = ray_bpe.load(output)
        assert list(found.vocab)[:-1] == list(expected.vocab)[1:]
        assert spelled(found) == spelled(expected)
    assert (run_record(output)["rounds"], run_record(output)["splits_counted"]) == (0, 0)


def test_the_same_run_is_recognised_and_another_is_not_replaced(text_file, tmp_path, caplog):
    path, output = text_file("hello hello world"), tmp_path / "out"
    first = ray_bpe.train(path, vocab_size=260, output=output)
    before = (output / "run.json").stat().st_mtime_ns, tokenizer_files(output)
    with caplog.at_level("INFO", "ray_bpe"):
        assert ray_bpe.train(path, vocab_size=260, output=output, workers=5).merges == first.merges
    assert "already holds the result" in caplog.text
    for change in ({"vocab_size": 261}, {"tie_break": "largest_content"}, {"pattern": "o200k"}):
        with pytest.raises(RayBpeError, match="--overwrite"):
            ray_bpe.train(path, output=output, **{"vocab_size": 260} | change)
    text_file("other text")
    with pytest.raises(RayBpeError, match="--overwrite"):
        ray_bpe.train(path, vocab_size=260, output=output)
    assert ((output / "run.json").stat().st_mtime_ns, tokenizer_files(output)) == before
    assert ray_bpe.train(path, vocab_size=260, output=output, overwrite=True).merges != first.merges


def test_a_foreign_tokenizer_is_not_replaced_and_other_files_are_kept(text_file, tmp_path):
    (output := tmp_path / "out").mkdir()
    (output / "tokenizer.json").write_text("{}")
    (output / "notes.txt").write_text("mine")
    with pytest.raises(RayBpeError, match="--overwrite"):
        ray_bpe.train(text_file("abab"), vocab_size=258, output=output)
    ray_bpe.train(text_file("abab"), vocab_size=258, output=output, overwrite=True)
    assert (output / "notes.txt").read_text() == "mine"


def test_a_result_that_lacks_a_file_is_completed(text_file, tmp_path):
    path, output = text_file("abab"), tmp_path / "out"
    ray_bpe.train(path, vocab_size=258, output=output)
    whole = tokenizer_files(output)
    (output / "model.json").unlink()
    ray_bpe.train(path, vocab_size=258, output=output)
    assert tokenizer_files(output) == whole


def test_an_unwritable_output_fails_before_counting(text_file, monkeypatch):
    monkeypatch.setattr("ray_bpe.jobs.lifecycle.started_engine", pytest.fail)
    path = text_file("abab")
    with pytest.raises(RayBpeError, match="cannot"):
        ray_bpe.train(path, vocab_size=258, output=path / "out")


def test_an_output_within_the_input_folder_is_not_input(text_file, tmp_path):
    text_file("abab")
    for _ in range(2):
        ray_bpe.train(tmp_path, vocab_size=258, output=tmp_path / "out")
    assert run_record(tmp_path / "out")["bytes"] == 4


def test_any_fsspec_url(text_file):
    found = ray_bpe.train(text_file("abab").as_uri(), vocab_size=258, output="memory://b/tokenizer")
    assert ray_bpe.load("memory://b/tokenizer").merges == found.merges == [(97, 98, 256, 2)]


def test_run_json_holds_the_facts(corpus, real_documents, tmp_path):
    ray_bpe.train(corpus, vocab_size=400, output=tmp_path / "out")
    facts = run_record(tmp_path / "out")
    assert facts["bytes"] == len("".join(real_documents).encode())
    assert facts["documents"] == len(real_documents)
    assert facts["settings"]["vocab_size"] == [400]
    assert facts["rounds"] == len(facts["round_details"]) > 0
    assert {"counting", "merging", "publishing"} <= set(facts["seconds"])
    assert facts["versions"]["ray_bpe"] == ray_bpe.__version__


def test_inputs_within_the_output_folder_are_input(text_file, tmp_path):
    text_file("abab")
    for sizes in ("258,259", "260,261"):
        ray_bpe.train(f"{tmp_path}/../{tmp_path.name}", vocab_size=sizes, output=tmp_path)
    assert run_record(tmp_path / "261")["bytes"] == 4


def test_an_output_named_like_a_glob_deletes_nothing_else(text_file):
    for output in ("memory://globs/tok1", "memory://globs/tok?", "memory://globs/tok?"):
        found = ray_bpe.train(text_file("abab"), vocab_size=258, output=output, overwrite=True)
    assert ray_bpe.load("memory://globs/tok1").merges == found.merges
