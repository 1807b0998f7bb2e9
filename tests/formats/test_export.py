"""Other libraries load what we write and give our ids, or the file is refused with its reason."""

import json
import re
from dataclasses import replace

import pytest
import tokenizers

from ray_bpe.formats.export import render_folder
from ray_bpe.formats.vocabulary import spell, spell_all, unspell
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.storage.own_files import TOKENIZER
from ray_bpe.tokenizer.model import END_OF_TEXT, Conventions, Model, byte_tokens
from ray_bpe.tokenizer.tokenizer import Tokenizer

from format_cases import (
    GPT2,
    SPECIALS,
    TEXTS,
    handmade,
    huggingface_ids,
    huggingface_of,
    learner_over,
    our_ids,
    random_texts,
    read,
    save,
    tiktoken_ids,
    tokenizers_1_ids,
    train,
    trained,
)

HUGGINGFACE = {"tokenizer.json", "tokenizer_config.json"}
PAIR = {"vocab.json", "merges.txt"}
TIKTOKEN = {"tokenizer.tiktoken"}
ONE_STEP = [name for name, preset in PRESETS.items() if len(preset.steps) == 1]
TOTAL_PATTERNS = [
    r"\p{N}{1,2}+\p{L}?|\p{L}+|\s++$|[\s\S]",
    r"\w+|\W{,3}[^\w\s]|\s+",
    r"(?i:'s|'ll)|\p{Han}|\pL+|[\x80-\xff\U0001F642]+|\PL",
]
SKIPPING_PATTERNS = [r"\p{L}+", r"^..|\S+$|(?<=a)\s+|.\Z", r"(?:ab)?+a|[^a]"]


def test_spelling():
    every_byte = bytes(range(256))
    assert spell(b" a\n\x80") == "ĠaĊĢ"
    assert set(spell(every_byte)) == set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    assert unspell(spell(every_byte)) == every_byte
    assert spell_all([b"", every_byte, b" ", b""]) == ["", spell(every_byte), "Ġ", ""]


def test_folder_has_every_file_with_model_json_last():
    files, reasons = render_folder(trained())
    hugging_face, gpt2 = ["tokenizer_config.json", "tokenizer.json"], ["merges.txt", "vocab.json"]
    assert (list(files), reasons) == (
        [*hugging_face, *gpt2, "tokenizer.tiktoken", "model.json"],
        {},
    )
    assert all(re.fullmatch(TOKENIZER.files, name) for name in files)
    reordered = replace(trained(), specials=dict(reversed(trained().specials.items())))
    assert render_folder(reordered)[0] == files


@pytest.mark.parametrize("pattern", [*ONE_STEP, *TOTAL_PATTERNS])
def test_libraries_give_our_ids(pattern, tmp_path):
    model = trained(pattern)
    assert save(model, tmp_path) == {}
    assert huggingface_ids(tmp_path) == tiktoken_ids(tmp_path, model) == our_ids(model)
    back = read(tmp_path / "tokenizer.json", pattern=model.pattern)
    assert our_ids(back) == our_ids(model)
    assert back.pattern == model.pattern or pattern not in PRESETS


def with_recipe(preset, normalize, unit="byte"):
    return replace(trained(unit=unit), recipe=Recipe(PRESETS[preset].steps, normalize))


@pytest.mark.parametrize("unit", ["byte", "unicode"])
@pytest.mark.parametrize("normalize", [None, "nfc", "nfkc"])
@pytest.mark.parametrize("preset", ["qwen2", "deepseek3", "smollm2"])
def test_a_recipe_goes_where_it_can_be_held(preset, normalize, unit, tmp_path):
    model = with_recipe(preset, normalize, unit)
    reasons = save(model, tmp_path)
    if normalize or preset not in ONE_STEP:
        assert set(reasons) == PAIR | TIKTOKEN
        assert (normalize.upper() if normalize else "steps") in reasons["vocab.json"]
    theirs = huggingface_of(tmp_path)
    assert [theirs.encode(text).ids for text in TEXTS] == our_ids(model)
    assert read(tmp_path) == model
    assert read(tmp_path / "tokenizer.json").recipe == model.recipe


def test_auto_tokenizer_gives_our_ids(tmp_path):
    from transformers import AutoTokenizer

    texts = [*TEXTS, "no clean - up , is n't it ?"]
    for model in [*map(trained, PRESETS), trained(unit="unicode")]:
        save(model, tmp_path)
        auto = AutoTokenizer.from_pretrained(tmp_path, local_files_only=True)
        ids = auto(texts)["input_ids"]
        assert ids == our_ids(model, texts)
        assert auto.batch_decode(ids) == texts
        assert (auto.eos_token_id, len(auto)) == (model.specials[END_OF_TEXT], len(model.tokens))


def test_tokenizers_1_gives_our_ids(tmp_path):
    models = [
        *map(trained, [*PRESETS, *TOTAL_PATTERNS, *SKIPPING_PATTERNS, None]),
        trained(unit="unicode"),
        *(with_recipe(name, "nfc") for name in PRESETS),
        replace(trained(), recipe=Recipe((PRESETS["llama3"].steps[0].replace("{1,3}", "+"),))),
        with_gaps_and_specials_first(),
        handmade([("a", "b")], extra=["abz"], whole_words=True),
    ]
    folders = [tmp_path / str(i) for i in range(len(models))]
    for model, folder in zip(models, folders, strict=True):
        save(model, folder)
    for model, (ids, _) in zip(models, tokenizers_1_ids(folders, TEXTS), strict=True):
        assert ids == our_ids(model), model.recipe


def with_two_names(model):
    return replace(model, specials={**model.specials, "<b>": model.specials["<a>"]})


def with_gaps_and_specials_first():
    bytes_only = Model(byte_tokens("byte_level"), (), {}, Recipe((GPT2,)))
    tokens = (*map(str.encode, SPECIALS), b"", *bytes_only.tokens, b"")
    base = replace(bytes_only, tokens=tokens, specials={s: i for i, s in enumerate(SPECIALS)})
    learner = learner_over(TEXTS, GPT2, base=base)
    learner.grow(400)
    return learner.model()


def test_any_id_layout(tmp_path):
    model = with_gaps_and_specials_first()
    assert save(model, tmp_path) == {}
    assert huggingface_ids(tmp_path) == tiktoken_ids(tmp_path, model) == our_ids(model)
    for name in ("tokenizer.json", "vocab.json", "tokenizer.tiktoken"):
        back = read(tmp_path / name, pattern=GPT2, specials=SPECIALS)
        assert (back.tokens, back.specials) == (model.tokens, model.specials)


@pytest.mark.parametrize("corpus", ["ab", "a\0\0b" * 3, "a\n\n" * 9, "z"])
def test_small_corpora_keep_every_byte(corpus, tmp_path):
    model = train([corpus])
    texts = [corpus, "abz", "".join(map(chr, range(256)))]
    assert save(model, tmp_path) == {}
    ids = our_ids(model, texts)
    assert list(map(Tokenizer(model).decode, ids)) == texts
    assert huggingface_ids(tmp_path, texts) == tiktoken_ids(tmp_path, model, texts) == ids
    assert our_ids(read(tmp_path / "merges.txt"), texts) == ids


def test_merges_txt_reloads(tmp_path):
    save(train(["a\n\n"] * 9), tmp_path)
    assert (tmp_path / "merges.txt").read_bytes() == "#version: 0.2\nĊ Ċ\n".encode()
    save(trained(), tmp_path)
    bpe = tokenizers.models.BPE.from_file(f"{tmp_path}/vocab.json", f"{tmp_path}/merges.txt")
    tokenizer = tokenizers.Tokenizer(bpe)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(list(SPECIALS))
    assert [tokenizer.encode(text).ids for text in TEXTS] == our_ids(trained())


@pytest.mark.parametrize(("preset", "count"), [("o200k", 1), ("gpt2", 6)])
def test_marks_stay_with_their_letters_only_under_o200k(preset, count, tmp_path):
    model = trained(preset)
    save(model, tmp_path)
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).pre_tokenizer
    ours = Pretokenizer(Recipe.of_pattern(model.pattern), []).pretokenize(
        Strings.of_texts(["हिन्दी"])
    )
    assert len(theirs.pre_tokenize_str("हिन्दी")) == ours.size == count


def test_a_loose_byte_has_length_one_in_every_file(tmp_path):
    save(trained(), tmp_path)
    assert json.loads((tmp_path / "model.json").read_bytes())["tokens"][0x80] == "Ģ"
    for name in ("model.json", "tokenizer.json", "vocab.json", "tokenizer.tiktoken"):
        assert read(tmp_path / name, pattern=GPT2).tokens[0x80] == b"\x80"


@pytest.mark.parametrize("pattern", [*SKIPPING_PATTERNS, None])
def test_skipped_text_is_kept_or_the_format_is_refused(pattern, tmp_path):
    model = trained(pattern)
    reasons = save(model, tmp_path)
    assert set(reasons) == PAIR | TIKTOKEN
    assert ("may skip text" if pattern else "no pattern") in reasons["tokenizer.tiktoken"]
    assert huggingface_ids(tmp_path) == our_ids(model)


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        (r"\b\w+|.", r"\\b"),
        (r"\X", r"\\X"),
        (r"(?s).+", "(?s"),
        (r"(?i:ss)|.", "(?i:ss)"),
        (r"[[:alpha:]]+|.", "[[:alpha:]"),
        (r"\p{Punct}+|.", "Punct"),
        (r"(ab)\1|.", r"\\1"),
        (r"(?<=a+)b|.", "(?<=a+)"),
        (r"\s++$+|.", "+'"),
        (r"\s*|\S+", "empty"),
    ],
)
def test_patterns_that_engines_read_differently_are_refused_by_name(pattern, named):
    files, reasons = render_folder(trained(pattern))
    assert list(files) == ["model.json"]
    assert named in reasons["tokenizer.json"]


def test_tiktoken_is_refused_a_pattern_that_it_would_misread():
    _, reasons = render_folder(trained(r"\S+$|[\s\S]"))
    assert set(reasons) == TIKTOKEN
    assert "`$`" in reasons["tokenizer.tiktoken"]


def test_unicode_unit_goes_to_hugging_face_as_characters(tmp_path):
    model = trained("o200k", "unicode")
    reasons = save(model, tmp_path)
    assert set(reasons) == PAIR | TIKTOKEN
    assert "the character '🙂'" in reasons["vocab.json"]
    texts = [*TEXTS, "unseen 語 ñ <0x80>"]
    assert huggingface_ids(tmp_path, texts) == our_ids(model, texts)
    back = read(tmp_path / "tokenizer.json")
    assert replace(back, merges=model.merges) == model
    assert [merge[:3] for merge in back.merges] == [merge[:3] for merge in model.merges]


def test_characters_of_two_bytes_fit_every_format(tmp_path):
    model = train(random_texts(0, 200, "ab éЖж"), unit="unicode")
    texts = TEXTS + random_texts(1, 100, "ab éЖжñ中")
    assert model.characters()
    assert save(model, tmp_path) == {}
    ids = our_ids(model, texts)
    assert huggingface_ids(tmp_path, texts) == tiktoken_ids(tmp_path, model, texts) == ids
    assert our_ids(read(tmp_path / "vocab.json"), texts) == ids


@pytest.mark.parametrize(
    ("frequent", "refused"), [("é", TIKTOKEN), ("語", HUGGINGFACE | PAIR | TIKTOKEN)]
)
def test_byte_fallback(frequent, refused, tmp_path):
    texts = [frequent] * 9 + ["ab"] * 3 + ["cd", "中", "中", "丁", "丁", "ñ"]
    learner = learner_over(texts, GPT2, "unicode")
    learner.grow(258)
    assert learner.finish_with_fallback(260) == 1
    model = learner.model()
    reasons = save(model, tmp_path)
    assert set(reasons) == refused
    if refused == TIKTOKEN:
        assert huggingface_ids(tmp_path, texts) == our_ids(model, texts)
    else:
        assert "byte fallback" in reasons["tokenizer.json"]
    assert read(tmp_path) == model


@pytest.mark.parametrize(
    ("model", "refused", "reason"),
    [
        (handmade([("a", "b"), ("b", "z")], extra=["bz"]), TIKTOKEN, "order of their ids"),
        (handmade([("b", "z"), ("a", "b"), ("ab", "z")]), TIKTOKEN, "b'abz'"),
        (handmade([], extra=["abz"]), PAIR | TIKTOKEN, "b'abz'"),
        (handmade([], extra=["abz"], whole_words=True), PAIR, "whole words"),
        (handmade([("a", "b"), ("b", "z"), ("a", "b")]), set(), ""),
        (handmade([]).with_specials(["<a>", "<a>b"]), TIKTOKEN, "may match either"),
        (with_two_names(handmade([]).with_specials(["<a>"])), PAIR, "one id"),
        (handmade([("a", "b")]).with_specials(["ab"]), HUGGINGFACE | PAIR, "special token 'ab'"),
        (handmade([(" ", "b")]).with_specials(["Ġb"]), HUGGINGFACE | PAIR, "special token 'Ġb'"),
        (handmade([("#version"[:i], "#versions"[i]) for i in range(1, 9)]), PAIR, "header"),
    ],
)
def test_unusual_models_are_exact_or_refused(model, refused, reason, tmp_path):
    reasons = save(model, tmp_path)
    assert set(reasons) == refused
    assert reason in " ".join(reasons.values())
    if not refused & HUGGINGFACE:
        assert huggingface_ids(tmp_path) == our_ids(model)
    if not refused & TIKTOKEN:
        assert tiktoken_ids(tmp_path, model) == our_ids(model)
    assert read(tmp_path) == model


def test_hugging_face_decodes_a_token_that_looks_like_its_spelling_of_bytes(tmp_path):
    names = ["<é>", "[Ġ.*]", "café"]
    model = handmade([("[", " "), ("[ ", "."), ("[ .", "*")]).with_specials(names)
    assert save(model, tmp_path) == {}
    texts = [*names, "a<é>[ .*]é café"]
    assert huggingface_ids(tmp_path, texts) == our_ids(model, texts)
    assert read(tmp_path / "tokenizer.json") == model
    assert tokenizers_1_ids([tmp_path], texts)[0][0] == our_ids(model, texts)


def test_a_second_name_that_a_role_needs_keeps_hugging_faces_files_out(tmp_path, caplog):
    model = handmade([]).with_specials(["<a>"])
    model = replace(model, specials={"<a>": 256, "<b>": 256})
    assert "tokenizer.json" not in save(model, tmp_path)
    assert "only as '<a>'" in caplog.text
    model = replace(model, conventions=Conventions({"eos_token": "<b>"}))
    assert "uses its other name '<b>'" in save(model, tmp_path)["tokenizer.json"]
