"""A folder means what `AutoTokenizer` says that it means, whoever has edited it."""

import json
import shutil

import pytest
from click.testing import CliRunner
from transformers import AddedToken, AutoTokenizer

import ray_bpe
from ray_bpe.cli import cli
from ray_bpe.errors import ConfigError, FormatError

from format_cases import TEXTS
from helpers import END, ROOT
from shard_readers import read_documents, tokenize, write_jsonl

SAMPLES = [*TEXTS[:40], "需 é Ġ a <x> b  <y>the Ġthe of<pad>!", "<s>cafe\u0301 12345</s>"]


@pytest.fixture(scope="module")
def trained(real_documents, tmp_path_factory):
    output = tmp_path_factory.mktemp("trained") / "t"
    ray_bpe.train(texts=real_documents[:2], vocab_size=400, output=output, no_checkpoint=True)
    return output


@pytest.fixture
def folder(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "t")


def run(command, input=None):
    return CliRunner().invoke(cli, command.split(), input, catch_exceptions=False).stdout


def update(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_bytes()) if file.exists() else {}) | changes))


def assert_as_auto_tokenizer(folder):
    ours, theirs = ray_bpe.load(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.encode_batch(SAMPLES, add_special_tokens=True) == theirs(SAMPLES).input_ids
    assert ours.vocab_size == len(theirs)
    chats = ours._model.conventions.chat_templates
    assert theirs.chat_template == (chats if len(chats) > 1 else ours.chat_template)
    added = theirs.added_tokens_decoder.items()
    assert ours.special_tokens == {token.content: i for i, token in added if token.special}
    assert ours.roles.items() <= theirs.special_tokens_map.items()
    assert ours.roles.get("eos_token") == theirs.eos_token
    return ours


EDITS = {
    "nothing": lambda t: None,
    "tokens": lambda t: t.add_tokens(["<x>", AddedToken("<y>", lstrip=True), "of"]),
    "roles": lambda t: t.add_special_tokens({"eos_token": "</s>", "pad_token": "<pad>"}),
    "list": lambda t: t.add_special_tokens({"extra_special_tokens": ["<x>"]}),
    "ordinary role": lambda t: setattr(t, "pad_token", "!"),
    "chat": lambda t: setattr(t, "chat_template", "{{ messages }}"),
    "named chat": lambda t: setattr(t, "chat_template", {"rag": "A", "default": "B"}),
    "spellings": lambda t: t.add_tokens(["é", "Ġ", "Ġthe"]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_transformers_holds_and_is_passed_on(edit, folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    EDITS[edit](theirs)
    theirs.save_pretrained(folder)
    ours = assert_as_auto_tokenizer(folder)
    run("convert t copy --format huggingface")
    copy = assert_as_auto_tokenizer("copy")
    assert (copy.vocab, copy.roles, copy.added_tokens) == (
        ours.vocab,
        ours.roles,
        ours.added_tokens,
    )
    (folder / "run.json").unlink()
    assert ray_bpe.load(folder)._model == ours._model


def test_every_command_sees_an_edit(folder, tmp_path):
    theirs = AutoTokenizer.from_pretrained(folder)
    theirs.add_tokens(["<x>", "é"])
    theirs.add_special_tokens({"eos_token": "</s>"})
    theirs.save_pretrained(folder)
    assert ray_bpe.load(folder).encode("需") == [233, 156, 128]
    ids = theirs(text := "a<x>é需 yy yy yy").input_ids
    corpus = write_jsonl(tmp_path / "a.jsonl", [text])
    assert run("encode t", text).split() == list(map(str, ids))
    assert run("decode t", "400") == "<x>"
    tokenize(folder, corpus, tmp_path / "shards")
    assert read_documents(tmp_path / "shards") == [[*ids, theirs.eos_token_id]]
    assert ray_bpe.evaluate(folder, corpus)["tokenizers"][0]["total"]["tokens"] == len(ids)
    run("train a.jsonl --from t --add 2 -o extended")
    run("prune t --input a.jsonl --vocab-size 300 -o pruned")
    for name in "extended", "pruned":
        ours = assert_as_auto_tokenizer(name)
        assert ({*ours.added_tokens}, ours.roles) == ({"<x>", "é"}, {"eos_token": "</s>"})


@pytest.mark.parametrize("format", ["huggingface", "ray-bpe", "gpt2"])
def test_converting_in_place_adds_a_token_for_all(format, folder):
    run(f"convert t t --format {format} --special <x> --overwrite")
    ours = assert_as_auto_tokenizer(folder)
    assert ours.special_tokens["<x>"] == 400
    assert ours.merges[0].count > 0


@pytest.mark.parametrize(
    "changes",
    [
        {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"},
        {"mask_token": {"__type": "AddedToken", "content": "<y>", "lstrip": True, "special": True}},
        {"pad_token": "of", "additional_special_tokens": ["<x>"]},
        {"added_tokens_decoder": {"450": {"content": "<x>", "special": True}}},
        {"added_tokens_decoder": {"399": {"content": END, "lstrip": True, "special": True}}},
        {"bos_token": END, "add_bos_token": True},
    ],
)
def test_an_edit_of_the_settings_alone_holds(changes, folder):
    update(folder / "tokenizer_config.json", **changes)
    ours = assert_as_auto_tokenizer(folder)
    text = f"a  {END}"
    assert ours.encode(text) == AutoTokenizer.from_pretrained(folder)(text).input_ids


def test_files_that_are_put_beside_ours_hold(folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert_as_auto_tokenizer(folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    update(folder / "special_tokens_map.json", eos_token="</s>")
    update(folder / "added_tokens.json", **{"</s>": 401, "<x>": 400})
    assert assert_as_auto_tokenizer(folder).added_tokens == {"<x>": 400}


def test_an_edit_of_model_json_alone_stops(folder):
    update(folder / "model.json", normalize="nfc")
    with pytest.raises(FormatError, match=r"model\.json was edited.*name one of the two files"):
        ray_bpe.load(folder)
    assert ray_bpe.load(folder / "model.json").normalize == "nfc"


@pytest.mark.parametrize("name", ["chat", "pruned", "superwords", "extended"])
def test_an_earlier_releases_folder_without_its_record_is_not_taken_for_edited(name, tmp_path):
    old = ROOT / "tests/fixtures/release-34f13bd" / name
    shutil.copytree(old, tmp_path / name, ignore=shutil.ignore_patterns("run.json"))
    assert ray_bpe.load(tmp_path / name)._model == ray_bpe.load(old / "model.json")._model


@pytest.mark.parametrize(
    ("config", "model_type"),
    [
        ({"tokenizer_class": "GPT2Tokenizer", "bos_token": END, "add_bos_token": True}, None),
        ({"tokenizer_class": "Qwen2TokenizerFast"}, None),
        ({"pad_token": END}, "gpt_neox"),
        ({}, "gpt2"),
        ({}, "qwen3"),
        ({}, "roberta"),
    ],
)
def test_a_class_or_a_type_of_model_shows_the_recipe_of_a_pair(config, model_type, folder):
    if model_type == "roberta":
        specials = (f"--special {name}" for name in ("<s>", "</s>", "<unk>", "<pad>", "<mask>"))
        run(f"convert t t --format gpt2 --overwrite {' '.join(specials)}")
    for name in "model.json", "tokenizer.json", "tokenizer_config.json":
        (folder / name).unlink()
    update(folder / "tokenizer_config.json", **config)
    if model_type:
        update(folder / "config.json", model_type=model_type)
    theirs = AutoTokenizer.from_pretrained(folder)
    ours = ray_bpe.load(folder)
    assert ours.encode_batch(SAMPLES, add_special_tokens=True) == theirs(SAMPLES).input_ids


@pytest.mark.parametrize(("model_type", "pattern"), [("qwen2", "qwen2"), ("qwen3_5", "qwen3.5")])
def test_a_recipe_that_the_type_of_model_would_replace_stops(model_type, pattern, folder, tmp_path):
    (tmp_path / "a.txt").write_text("".join(SAMPLES), "utf-8")
    for place in folder, tmp_path / "model":
        place.mkdir(exist_ok=True)
        update(place / "config.json", model_type=model_type)
    theirs = AutoTokenizer.from_pretrained(folder)(SAMPLES).input_ids
    assert theirs != ray_bpe.load(folder / "tokenizer.json").encode_batch(SAMPLES)
    for command in (
        "encode t",
        "train a.txt --vocab-size 400 -o model",
        "convert t/tokenizer.json model --format huggingface",
    ):
        with pytest.raises(ConfigError, match=f"config.json of a {model_type} model"):
            run(command)
    run(f"train a.txt --vocab-size 400 -o model --pattern {pattern} --normalize nfc")
    assert_as_auto_tokenizer("model")


def test_transformers_adds_a_token_past_the_ids_that_an_extension_skipped(folder, tmp_path):
    extension = {"from_tokenizer": folder, "first_new_id": 410, "add": 20, "output": "extended"}
    ours = ray_bpe.train(texts=TEXTS, **extension)
    assert ray_bpe.load("extended/tokenizer.json").vocab == ours.vocab
    theirs = AutoTokenizer.from_pretrained("extended")
    theirs.add_tokens(["<x>"])
    theirs.save_pretrained("extended")
    assert assert_as_auto_tokenizer("extended").added_tokens == {"<x>": 430}
