"""Files from other libraries give those libraries' ids, or one line that says why they cannot."""

import base64
import codecs
import json
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers

from ray_bpe.errors import ConfigError, FormatError, MissingFileError, StorageError
from ray_bpe.formats.export import render_folder
from ray_bpe.formats.vocabulary import spell
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.storage.versioned import NewerFormatError
from ray_bpe.tokenizer.model import END_OF_TEXT, Conventions, Merge, Model, Template, byte_tokens
from ray_bpe.tokenizer.tokenizer import Tokenizer

from format_cases import (
    GPT2,
    SPECIALS,
    TEXTS,
    huggingface_ids,
    huggingface_of,
    our_ids,
    random_texts,
    read,
    save,
    tiktoken_ids,
    trained,
)

FIXTURE = Path(__file__).parents[1] / "fixtures" / "model-v1"
READABLE = ["model.json", "tokenizer.json", "vocab.json", "merges.txt", "tokenizer.tiktoken"]
DIGITS = {spell(token): i for i, token in enumerate([*byte_tokens("raw"), b"23", b"34"])}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
ENDS = {"type": "RobertaProcessing", "cls": [END_OF_TEXT, 900], "sep": ["<|end|>", 901]}
ENDS |= {"trim_offsets": True, "add_prefix_space": False}
LACKS_Z = {"vocab": {**DIGITS, END_OF_TEXT: 900, "<|end|>": 901}, "merges": ["2 3"]}
del LACKS_Z["vocab"]["z"], LACKS_Z["vocab"]["A"]
LACKS_A = {"vocab": {name: i for name, i in DIGITS.items() if name != "A"}, "merges": ["3 4"]}


def split(regex, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}


def splits(*steps, use_regex=False):
    return {"type": "Sequence", "pretokenizers": [*steps, {**BYTE_LEVEL, "use_regex": use_regex}]}


def added(content, id, **flags):
    names = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"id": id, "content": content, **dict.fromkeys(names, False), **flags}


FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
STATED = [added(special, 900 + i, special=True) for i, special in enumerate(SPECIALS)]


def write_edited(folder, changes):
    document = json.loads(render_folder(trained())[0]["tokenizer.json"])
    document |= {**changes, "model": document["model"] | changes.get("model", {})}
    (folder / "tokenizer.json").write_text(json.dumps(document))


def refusal(path, kind=FormatError, **options):
    with pytest.raises(kind) as caught:
        read(path, **options)
    message = str(caught.value)
    assert path.name in message
    assert "\n" not in message
    return message


def saved_again(model, folder):
    (folder / "model.json").write_bytes(render_folder(model)[0]["model.json"])
    assert json.loads((folder / "model.json").read_bytes())["version"] == 2
    return folder


def test_the_stored_version_1_file_loads(tmp_path):
    tokens = (*byte_tokens("raw"), b"ab", b" ab", END_OF_TEXT.encode())
    merges = (Merge(97, 98, 256, 2**32 + 1), Merge(32, 256, 257, 2))
    model = Model(tokens, merges, {END_OF_TEXT: 258}, Recipe((GPT2,)))
    assert read(FIXTURE) == model
    assert read(saved_again(model, tmp_path)) == model


def test_the_stored_version_2_file_loads():
    model = Model(
        (b"<s>", *byte_tokens("raw")[:255], b"ab", b"", b"<think>", b"<mask>"),
        (Merge(98, 99, 256, 7),),
        {"<s>": 0, "<|start|>": 0, "<mask>": 259},
        Recipe((r"\p{N}", GPT2), "nfc"),
        added={"ab": 256, "<think>": 258},
        flags={"<mask>": ("lstrip",), "ab": ("single_word", "ordinary")},
        conventions=Conventions(
            {"bos_token": "<s>"},
            Template.starting_with("<s>"),
            {"default": "{{ messages[0].content }}"},
            {"model_max_length": 512},
        ),
    )
    stored = FIXTURE.with_name("model-v2")
    assert read(stored) == model
    assert render_folder(model)[0]["model.json"] == (stored / "model.json").read_bytes()
    ids = Tokenizer(model).encode("<|start|>ab 12  <mask><think>", add_special_tokens=True)
    assert ids == [0, 0, 256, 33, 50, 51, 259, 258]


def test_a_version_1_pattern_with_a_nested_set_keeps_its_meaning(tmp_path):
    document = json.loads((FIXTURE / "model.json").read_bytes()) | {"pattern": "[a[b]]+|."}
    (tmp_path / "model.json").write_text(json.dumps(document))
    model = read(tmp_path)
    assert our_ids(model, ["ab"]) == [[97, 98]]
    assert read(saved_again(model, tmp_path)) == model
    assert our_ids(replace(model, recipe=Recipe.of_pattern(document["pattern"])), ["ab"]) == [[256]]


def test_a_newer_version_is_refused(tmp_path):
    text = (FIXTURE / "model.json").read_text("utf-8").replace('"version": 1', '"version": 4')
    (tmp_path / "model.json").write_text(text, "utf-8")
    assert "upgrade" in refusal(tmp_path, NewerFormatError)


def test_a_folder_gives_its_fullest_file(tmp_path):
    model = trained("cl100k")
    save(model, tmp_path)
    assert read(tmp_path) == model
    (tmp_path / "model.json").unlink()
    assert read(tmp_path).pattern == model.pattern
    (tmp_path / "tokenizer.json").unlink()
    assert read(tmp_path, pattern=model.pattern).specials == model.specials
    (tmp_path / "vocab.json").unlink()
    assert "--pattern or --regex" in refusal(tmp_path, ConfigError)
    assert our_ids(read(tmp_path, pattern=model.pattern, specials=SPECIALS)) == our_ids(model)
    (tmp_path / "other.tiktoken").touch()
    assert "several" in refusal(tmp_path)


def test_nothing_there(tmp_path):
    assert "holds no" in refusal(tmp_path, MissingFileError)
    assert "no tokenizer" in refusal(tmp_path / "absent", MissingFileError)


def test_renamed_files(tmp_path):
    save(trained(), tmp_path)
    for name in ("model.json", "tokenizer.json"):
        assert read((tmp_path / name).replace(tmp_path / "mine.json")).tokens == trained().tokens
    ranks = (tmp_path / "tokenizer.tiktoken").rename(tmp_path / "ranks.txt")
    assert "--source-format" in refusal(ranks)
    assert (
        read(ranks, format="tiktoken", pattern=GPT2, specials=SPECIALS).tokens == trained().tokens
    )


def test_patterns_are_never_assumed_or_replaced(tmp_path):
    save(trained("o200k"), tmp_path)
    for path in tmp_path, tmp_path / "vocab.json":
        assert read(path).recipe.preset == "o200k"
        assert "'o200k', not 'gpt2'" in refusal(path, ConfigError, pattern=GPT2)
    for name in "model.json", "tokenizer.json":
        (tmp_path / name).unlink()
    assert "--pattern or --regex" in refusal(tmp_path, ConfigError)
    (tmp_path / "tokenizer_config.json").unlink()
    assert "--pattern or --regex" in refusal(tmp_path, ConfigError)


@pytest.mark.parametrize("name", READABLE)
def test_files_as_editors_save_them(name, tmp_path):
    save(trained(), tmp_path)
    file = tmp_path / name
    clean, data = read(file, pattern=GPT2), file.read_bytes()
    file.write_bytes(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n") + b" \r\n")
    assert read(file, pattern=GPT2) == clean
    file.write_bytes(data.decode().encode("utf-16"))
    assert "UTF-8" in refusal(file, pattern=GPT2)


@pytest.mark.parametrize("name", READABLE)
def test_damaged_and_foreign_files(name, tmp_path):
    save(trained(), tmp_path)
    file = tmp_path / name
    for data in (file.read_bytes()[:1000], b"", b"[]", b'{"a": -1}', b"<html>\n</html>", b"\xff"):
        file.write_bytes(data)
        refusal(file, pattern=GPT2)


def test_a_tokenizer_that_hugging_face_trained(tmp_path):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.post_processor = tokenizers.processors.ByteLevel()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        initial_alphabet=byte_level.alphabet(),
        special_tokens=[END_OF_TEXT],
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.add_tokens(["<|end|>", "\t\t"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert read(tmp_path).pattern == GPT2
    assert our_ids(read(tmp_path)) == huggingface_ids(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"pre_tokenizer": splits(split(PRESETS["cl100k"].steps[0]))},
        {"pre_tokenizer": splits(split(r"\S+$|\s{1,2}+|\x{4e2d}.|.\z"))},
        {"pre_tokenizer": splits(split(PRESETS["llama3"].steps[0], "Removed", invert=True))},
        {"pre_tokenizer": splits({**split(""), "pattern": {"String": "."}})},
        {"pre_tokenizer": splits()},
        {"normalizer": {"type": "Sequence", "normalizers": []}},
        {"model": {"merges": ["2 3", "3 4", "2 3"], "vocab": DIGITS}, "added_tokens": []},
        {"model": {"merges": [], "ignore_merges": True}},
        {"normalizer": {"type": "NFC"}},
        {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "NFC"}]}},
        {"pre_tokenizer": splits(split("a"), split("b+"), use_regex=True)},
        {"pre_tokenizer": splits(split("[a[bB]]+"))},
        {"pre_tokenizer": splits({"type": "Digits", "individual_digits": False})},
        {"pre_tokenizer": splits({"type": "Punctuation", "behavior": "Contiguous"})},
        {"pre_tokenizer": splits({"type": "Punctuation", "behavior": "Isolated"})},
        {"post_processor": ENDS},
        {"post_processor": {"type": "BertProcessing", "cls": ENDS["cls"], "sep": ENDS["sep"]}},
        {"model": LACKS_Z},
        {"model": {**LACKS_Z, "unk_token": "<|end|>"}},
        *({"added_tokens": [*STATED, added("Ba", 902, **{flag: True})]} for flag in FLAGS),
        {"added_tokens": [*STATED, added("Жж", 902, single_word=True)]},
        {"added_tokens": [*STATED, added("a", 97), added("\n", 902)]},
        {"added_tokens": [*STATED, added("a", 97, single_word=True)]},
        {"added_tokens": [*STATED, added("Ġ", 32), added("é", 0xE9)]},
        {"added_tokens": [*STATED, added("\tb", 950), added("b\t", 940), added("\tb", 950)]},
        {"added_tokens": [*STATED, added("b ", 902), added("ab ", 903, normalized=True)]},
        {"normalizer": {"type": "NFKC"}, "added_tokens": [*STATED, added("22", 902)]},
    ],
)
def test_variants_of_tokenizer_json_give_its_ids_and_are_written_back(changes, tmp_path):
    write_edited(tmp_path, changes)
    texts = [*TEXTS, *random_texts(1, 100, ["Ba", "Жж", "a", "b", " ", "\t", "1", "2", "²"])]
    model, copy = read(tmp_path), tmp_path / "copy"
    save(model, copy)
    assert read(copy) == model
    theirs, again = (huggingface_of(folder) for folder in (tmp_path, copy))
    for adds in (False, True):
        ids = Tokenizer(model).encode_batch(texts, add_special_tokens=adds)
        for tokenizer in (theirs, again):
            assert ids == [tokenizer.encode(text, add_special_tokens=adds).ids for text in texts]
    pairs = [tokenizer.encode("a", "b") for tokenizer in (theirs, again)]
    assert (pairs[0].ids, pairs[0].type_ids) == (pairs[1].ids, pairs[1].type_ids)


def test_an_id_that_hugging_face_would_change_is_reported(tmp_path, caplog):
    write_edited(tmp_path, {"added_tokens": [*STATED, added("<x>", 950)]})
    assert read(tmp_path).added == {"<x>": huggingface_of(tmp_path).token_to_id("<x>")}
    assert "states the id 950 for '<x>', but Hugging Face gives it 902" in caplog.text


def test_a_missing_byte_is_never_lost_in_silence(tmp_path, caplog):
    write_edited(tmp_path, {"model": LACKS_Z})
    tokenizer = Tokenizer(read(tmp_path))
    assert (tokenizer.encode("ab"), caplog.text) == ([97, 98], "")
    assert tokenizer.encode_batch(["azb", "z", "zz"]) == [[97, 98], [], []]
    assert tokenizer.encode("zzz") == []
    assert caplog.text.count("no token for the byte 0x7a, which is left out") == 1
    assert "0x41" in save(read(tmp_path), tmp_path / "copy")["tokenizer.tiktoken"]


def test_a_file_saved_after_a_call_with_truncation_loads(tmp_path):
    from transformers import AutoTokenizer

    save(trained(), tmp_path / "ours")
    auto = AutoTokenizer.from_pretrained(tmp_path / "ours", pad_token=END_OF_TEXT)
    auto(["a b c d", "a"], truncation=True, max_length=2, padding=True)
    auto.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert json.loads((tmp_path / "tokenizer.json").read_bytes())["truncation"]
    assert our_ids(read(tmp_path)) == our_ids(trained())


@pytest.mark.parametrize("vocabulary", ["tokenizer.json", "vocab.json"])
def test_the_files_beside_a_vocabulary(vocabulary, tmp_path):
    save(trained(), tmp_path)
    config = {
        "added_tokens_decoder": {"902": added("<think>", 902, rstrip=True)},
        "bos_token": {"__type": "AddedToken", "content": "<|end|>"},
        "pad_token": "<pad>",
        "unk_token": None,
        "add_bos_token": False,
        "model_max_length": 10**30,
        "padding_side": "left",
        "chat_template": [{"name": "default", "template": "A"}, {"name": "rag", "template": "B"}],
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    model = read(tmp_path / vocabulary)
    assert (model.added, model.flags) == ({"<think>": 902}, {"<think>": ("rstrip",)})
    assert model.specials["<pad>"] == 903
    roles, templates = {"bos_token": "<|end|>", "pad_token": "<pad>"}, {"default": "A", "rag": "B"}
    assert model.conventions == Conventions(roles, None, templates, {"padding_side": "left"})
    save(model, tmp_path / "copy")
    assert read(tmp_path / "copy/tokenizer.json") == model
    (tmp_path / "chat_template.jinja").write_text("C")
    assert read(tmp_path / vocabulary).conventions.chat_templates == {"default": "C"}
    for damaged in ("", "{", '{"bos_token": {"content": 1}}', '{"chat_template": 1}'):
        (tmp_path / "tokenizer_config.json").write_text(damaged)
        assert "tokenizer_config.json is damaged" in refusal(tmp_path / vocabulary)


def test_settings_that_are_there_and_cannot_be_read_are_not_left_out(tmp_path):
    save(trained(), tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / "tokenizer_config.json").mkdir()
    with pytest.raises(StorageError, match=r"cannot read .*tokenizer_config\.json"):
        read(tmp_path / "tokenizer.json")


def test_an_empty_token_keeps_its_id_from_others(tmp_path):
    """Whisper's ranks end in one, and its special tokens follow."""
    save(trained(), tmp_path)
    ranks, copy = tmp_path / "tokenizer.tiktoken", tmp_path / "copy"
    ranks.write_bytes(ranks.read_bytes() + b"= 900\n")
    model = read(ranks, pattern=GPT2, specials=SPECIALS)
    assert model.specials == {END_OF_TEXT: 901, "<|end|>": 902}
    save(model, copy)
    assert our_ids(model) == tiktoken_ids(copy, model) == huggingface_ids(copy)
    for file in copy / "tokenizer.json", copy / "vocab.json":
        assert read(file) == model
        file.write_text(file.read_text("utf-8").replace("<|unused 900|>", ""), "utf-8")
        assert read(file) == model


def test_openais_end_of_text_is_not_given_the_free_id_before_it(tmp_path):
    words = (n.to_bytes(3, "big") for n in range(100_000))
    lines = (
        b"%b %d\n" % (base64.b64encode(t), i) for i, t in enumerate([*byte_tokens("raw"), *words])
    )
    (ranks := tmp_path / "cl100k_base.tiktoken").write_bytes(b"".join(lines))
    message = refusal(ranks, ConfigError, pattern=GPT2, specials=[END_OF_TEXT])
    assert f"--special-id '{END_OF_TEXT}=100257'" in message


def test_special_ids_must_be_free(tmp_path):
    save(trained(), tmp_path)
    ranks = tmp_path / "tokenizer.tiktoken"
    model = read(ranks, pattern=GPT2, specials=["<a>", "<b>"], special_ids={"<c>": 901})
    assert model.specials == {"<a>": 900, "<c>": 901, "<b>": 902}
    assert "which b'a' has" in refusal(ranks, pattern=GPT2, special_ids={"<c>": 97})
    assert "has the id 900, not 950" in refusal(tmp_path, special_ids={END_OF_TEXT: 950})


def test_a_sentencepiece_file_is_named_as_one(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\x00\x00\x80\xbf")
    assert "SentencePiece" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"normalizer": {"type": "NFD"}}, "normalizer NFD"),
        ({"pre_tokenizer": {"type": "Metaspace", "replacement": "_"}}, "Metaspace"),
        ({"pre_tokenizer": None}, "ByteLevel"),
        ({"pre_tokenizer": splits(BYTE_LEVEL, split("[0-9]{3}"))}, "after ByteLevel"),
        ({"pre_tokenizer": splits(split("a", "Removed", invert=True))}, "Removed"),
        ({"pre_tokenizer": splits(split(r"\h+"))}, r"\\h"),
        ({"pre_tokenizer": splits(split(r"\pN"))}, r"\\pN"),
        ({"post_processor": {"type": "Other"}}, "post_processor Other"),
        ({"post_processor": {**ENDS, "cls": ["a", 97]}}, "id 97"),
        ({"model": {"dropout": 0.1}}, "dropout"),
        ({"model": {"end_of_word_suffix": "</w>"}}, "end_of_word_suffix"),
        ({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "Unigram"),
        ({"model": {"vocab": {"a": 10**12}, "merges": []}, "added_tokens": []}, "not between"),
        ({"model": {"merges": ["q q"]}}, "'qq'"),
        ({"added_tokens": [added("<x>", 257)], "model": LACKS_A}, "cannot have the id"),
        ({"model": {**LACKS_Z, "unk_token": "<|end|>", "fuse_unk": True}}, "fuse_unk"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(changes, named, tmp_path):
    write_edited(tmp_path, changes)
    assert named in refusal(tmp_path / "tokenizer.json")


def test_an_old_file_of_another_kind_is_not_called_damaged(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}, "unk_token": "a"}}')
    assert "WordPiece or Unigram model" in refusal(tmp_path)


def test_a_prefix_space_in_the_settings_alone_is_ambiguous(tmp_path):
    save(trained(), tmp_path)
    config = {"add_prefix_space": False, "split_special_tokens": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert read(tmp_path).conventions.settings == {"split_special_tokens": True}
    (tmp_path / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    assert "sets add_prefix_space" in refusal(tmp_path, ConfigError)


def test_tiktoken_file_gives_back_the_trained_merges(tmp_path):
    model = trained()
    save(model, tmp_path)
    merges = tuple(merge._replace(count=0) for merge in model.merges)
    back = read(tmp_path / "tokenizer.tiktoken", pattern=GPT2, specials=SPECIALS)
    assert back == replace(model, merges=merges)


def test_any_tiktoken_vocabulary_gives_tiktokens_ids(rng, tmp_path):
    """Tokens in random order, some of which no joining reaches."""
    texts = random_texts(0, 60, "aaabbbc ")
    for _ in range(60):
        words = [bytes(rng.choices(b"abc", k=rng.randint(2, 5))) for _ in range(rng.randint(1, 60))]
        tokens = list(dict.fromkeys([*byte_tokens("raw"), *words]))
        ids = rng.sample(range(400), len(tokens))
        lines = (b"%b %d\n" % (base64.b64encode(t), i) for t, i in zip(tokens, ids, strict=True))
        (tmp_path / "tokenizer.tiktoken").write_bytes(b"".join(lines))
        model = read(tmp_path / "tokenizer.tiktoken", pattern=GPT2, specials=[])
        cases = texts + [word.decode() for word in words]
        expected = tiktoken_ids(tmp_path, model, cases)
        assert our_ids(model, cases) == expected
        assert "tokenizer.tiktoken" not in save(model, tmp_path)
        assert huggingface_ids(tmp_path, cases) == expected
