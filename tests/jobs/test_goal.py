"""The settings for a recipe, special tokens, extending and imitating, from flags to the folder."""

import json
import re

import pytest
import regex
import tokenizers
from click.testing import CliRunner
from tokenizers import AddedToken, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import ray_bpe
from ray_bpe.cli import cli
from ray_bpe.errors import RayBpeError
from ray_bpe.pretokenize.patterns import PRESETS

from format_cases import TEXTS, huggingface_of
from helpers import END, ROOT, run_cli, run_record, tokenizer_files

CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
HELLO = [{"role": "user", "content": "Hello"}]
NEW_WORDS = "ᎣᏏᏲ ᏙᎯᏧ ᏣᎳᎩ ᎦᏬᏂᎯᏍᏗ <think> ᎠᏆᏚᎵᎭ 12345 <mask> ᎠᏆᏕᎶᏆᏍᏗ\n" * 3


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, real_documents):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text(END.join([real_documents[3][:20000], *TEXTS]), "utf-8")
    (tmp_path / "new.txt").write_text(NEW_WORDS, "utf-8")
    (tmp_path / "chat.jinja").write_text(CHAT)
    return tmp_path


def run(*arguments, input=None):
    result = CliRunner().invoke(cli, list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def train(*flags, output="out", size=400):
    run("train", "corpus.txt", "--vocab-size", size, "-o", output, "--overwrite", *flags)
    return ray_bpe.load(output)


def extend(*flags, old="old"):
    run("train", "new.txt", "--from", old, "-o", "out", "--overwrite", *flags)
    return ray_bpe.load("out")


@pytest.fixture
def old(folder):
    """A folder that transformers saved, with all that such a folder can hold."""
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.normalizer = tokenizers.normalizers.NFC()
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    theirs.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level])
    theirs.decoder = tokenizers.decoders.ByteLevel()
    options = {"initial_alphabet": byte_level.alphabet(), "special_tokens": ["<s>", "</s>"]}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False, **options)
    theirs.train_from_iterator(TEXTS, trainer)
    theirs.add_tokens(["<think>"])
    theirs.add_special_tokens([AddedToken("<mask>", lstrip=True, special=True)])
    theirs.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    PreTrainedTokenizerFast(
        tokenizer_object=theirs, chat_template=CHAT, model_max_length=4096, **roles
    ).save_pretrained("old")
    return AutoTokenizer.from_pretrained("old")


def assert_used_alike(new, old):
    assert new.special_tokens_map == old.special_tokens_map
    assert (new.chat_template, new.model_max_length) == (CHAT, 4096)
    assert new.convert_ids_to_tokens(new("  <mask><think>").input_ids) == [
        *("<s>", "<mask>", "<think>", "</s>")
    ]
    assert new.decode(new("a<think>").input_ids, skip_special_tokens=True) == "a<think>"
    assert new(TEXTS).input_ids == ray_bpe.load("out").encode_batch(TEXTS, add_special_tokens=True)


def test_steps_and_a_preset_among_them(folder):
    stepped = train("--step", r"\p{N}", "--step", "gpt2", "--normalize", "nfkc")
    assert (stepped.steps, stepped.pattern) == (PRESETS["smollm2"].steps, None)
    assert stepped.decode(stepped.encode("ﬁ²")) == "fi2"
    assert stepped.encode_batch(TEXTS) == [
        huggingface_of(folder / "out").encode(t).ids for t in TEXTS
    ]
    train("--pattern", "smollm2", "--normalize", "nfkc", output="preset")
    assert tokenizer_files("preset") == tokenizer_files("out")


def test_ranks_take_a_recipe_wherever_they_are_opened():
    trained, ranks = train(), "out/tokenizer.tiktoken"
    given = ["--step", "smollm2", "--normalize", "nfkc", "--special-id", "<s>=500"]
    loaded = ray_bpe.load(ranks, pattern="smollm2", normalize="nfkc", special_tokens={"<s>": 500})
    ids = [500, *trained.encode("ab"), 49, 50]
    assert loaded.encode("<s>ab1²") == ids
    assert run("encode", ranks, *given, input="<s>ab1²").split() == list(map(str, ids))
    run("convert", ranks, "hf", "--format", "huggingface", *given)
    assert ray_bpe.load("hf", pattern=[r"\p{N}", "gpt2"]).encode("<s>ab1²") == ids
    with pytest.raises(RayBpeError, match="has nfkc, not nfc"):
        ray_bpe.load("hf", normalize="nfc")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--regex a+ --regex b+", "--regex is given 2 times.*--step"),
        ("--pattern gpt2 --pattern o200k", "--pattern is given 2 times.*--step"),
        ("--vocab-size 500", "--vocab-size is given 2 times.*commas"),
        ("--config a.yaml --config b.yaml", "--config is given 2 times"),
        ("--step lama3", r"write \(\?:lama3\).*did you mean 'llama3'"),
        ("--step cl100k_base", "did you mean 'cl100k'"),
        ("--regex kimi", "give it with --pattern"),
        ("--superwords-after 300 --superwords-regex GPT-2", "did you mean 'gpt2'"),
        ("--special <s>,</s>", "would be one token: give each with its own flag"),
        ("--added ['<a>','<b>']", "would be one token"),
        ("--special-id <s>=500,</s>=501", "would be one token"),
        (r"--separator \n\n", "plain backslash"),
    ],
)
def test_flags_that_hardly_mean_what_they_say_stop(flags, message, folder):
    with pytest.raises(RayBpeError, match=message):
        train(*flags.split())
    assert not list(folder.glob("out*"))


def test_there_is_a_way_to_mean_them(folder):
    (folder / "a.yaml").write_text("special_tokens: <s> </s>")
    with pytest.raises(RayBpeError, match="would be one token"):
        train("--config", "a.yaml")
    (folder / "a.yaml").write_text("special_tokens: ['<s>,</s>']")
    ours = train("--config", "a.yaml", "--step", "(?:lama3)", "--added", "<a,b>", "--added", "][")
    assert ({*ours.special_tokens}, ours.pattern) == ({"<s>,</s>"}, "(?:lama3)")


def test_a_given_special_token_that_was_only_added_becomes_special(old):
    assert "<think>" in ray_bpe.load("old", special_tokens=["<think>"]).special_tokens


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--regex", r"\X"], r"tokenizer.json, tokenizer_config.json.* will not be written.*\\X"),
        (["--normalize", "nfc"], "tokenizer.tiktoken will not be written.*NFC"),
        (["--pattern", "deepseek3"], "vocab.json.* merges.txt.* will not be written.*3 steps"),
        (["--added", "<think>"], "tokenizer.tiktoken will not be written.*<think>"),
    ],
)
def test_a_format_that_is_left_out_is_named_before_counting(flags, warning, folder, caplog):
    (folder / "corpus.txt").write_bytes(b"counting fails at \xff")
    with pytest.raises(RayBpeError, match=r"(?i)utf-8"):
        train(*flags)
    assert re.search(warning, caplog.text)


def test_files_left_out_for_one_reason_share_a_warning(folder, caplog):
    train("--superwords-after", "260")
    before, after = (line for line in caplog.messages if "written" in line)
    assert before.startswith("vocab.json, merges.txt and tokenizer.tiktoken will not be written")
    assert after == before.replace("will not be", "are not")
    assert after.endswith("use tokenizer.json, whose readers keep it.")


def test_digits_grouped_from_the_right_are_exported(folder):
    grouping = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\P{N}+"
    ours, text = train("--regex", grouping), "a 1234567 12"
    assert run_record("out")["not_written"] == {}
    assert huggingface_of(folder / "out").encode(text).ids == ours.encode(text)
    assert regex.findall(ours.pattern, text) == ["a ", "1", "234", "567", " ", "12"]


@pytest.mark.parametrize("first", [False, True])
def test_the_folder_is_ready_for_a_model(first):
    ours = train(
        *("--bos-token", "<s>", "--eos-token", "</s>", "--pad-token", "<pad>", "--add-bos"),
        *("--added", "<think>", "--chat-template", "chat.jinja", "--pad-to-multiple", 64),
        *["--specials-first"] * first,
    )
    start = 0 if first else 395
    ids = {name: start + i for i, name in enumerate([END, "<s>", "</s>", "<pad>"])}
    ids |= {f"<|reserved_{i}|>": 400 + i for i in range(48)}
    assert (ours.special_tokens, ours.added_tokens) == (ids, {"<think>": 399})
    auto, bos, pad = AutoTokenizer.from_pretrained("out"), ids["<s>"], ids["<pad>"]
    assert (len(auto), auto.eos_token_id) == (448, ids["</s>"])
    a, one = ours.encode("a")[0], ours.encode("1")[0]
    assert auto(["a", "a1<think>"], padding=True).input_ids == [
        [bos, a, pad, pad],
        [bos, a, one, 399],
    ]
    assert auto("a", "a").input_ids == [bos, a, bos, a]
    assert auto.decode([bos, 399, pad], skip_special_tokens=True) == "<think>"
    assert auto.apply_chat_template(HELLO)["input_ids"] == ours.encode("<s>user: Hello</s>")
    assert run("encode", "out", "--add-special-tokens", input="a") == f"{bos} {a}\n"
    plain = ours.encode("<s><think>", specials_as_text=True)
    assert (bos in plain, plain[-1]) == (False, 399)


def test_settings_for_the_files_alone_are_noticed_and_learn_nothing_again(folder):
    train("--bos-token", "<s>")
    again = ["train", "corpus.txt", "--vocab-size", 400, "-o", "out", "--bos-token", "<s>"]
    for flags in ["--add-bos"], ["--pad-to-multiple", 7], ["--chat-template", "chat.jinja"]:
        with pytest.raises(RayBpeError, match="holds another tokenizer"):
            run(*again, *flags)
        run(*again, *flags, "--overwrite")
        assert run_record("out")["rounds"] == 0
    (folder / "chat.jinja").write_text("edited")
    with pytest.raises(RayBpeError, match="holds another tokenizer"):
        run(*again, *flags)


@pytest.mark.parametrize(
    "flags",
    [
        ["--normalize", "nfc"],
        ["--added", "<think>"],
        ["--step", "."],
    ],
)
def test_counts_serve_only_their_own_recipe(flags):
    run("count", "corpus.txt", "-o", "counts", *flags)
    run("train", "--counts", "counts", "--vocab-size", 300, "-o", "stored", *flags)
    train(*flags, size=300)
    assert tokenizer_files("stored") == tokenizer_files("out")
    with pytest.raises(RayBpeError, match="counts"):
        run("train", "--counts", "counts", "--vocab-size", 300, "-o", "other", "--pattern", "gpt2")


def test_an_extension_keeps_roles_added_tokens_and_templates(old):
    extend("--add", 20)
    new = AutoTokenizer.from_pretrained("out")
    assert len(new) == len(old) + 20
    assert old.get_vocab().items() <= new.get_vocab().items()
    assert_used_alike(new, old)


def test_an_extension_can_add_tokens_and_change_their_kind(old, folder):
    new = extend("--add", 20, "--eos-token", "<think>", "--added", "<tool>", "--added", "a")
    ids = old.get_vocab()
    assert new.special_tokens["<think>"] == ids["<think>"]
    assert new.added_tokens == {"a": ids["a"], "<tool>": len(old) + 19}
    last = json.loads((folder / "out/new_tokens.json").read_bytes())["tokens"][-1]
    assert (last["token"], last["old_ids"]) == ("<tool>", old("<tool>").input_ids[1:-1])
    assert AutoTokenizer.from_pretrained("out")("ba<tool>").input_ids[1:-1] == new.encode(
        "ba<tool>"
    )


def test_new_tokens_json_has_its_stored_form_and_goes_with_its_tokenizer(folder):
    (folder / "new.txt").write_text(" abc abc")
    fixtures = ROOT / "tests/fixtures"
    extend("--add", 2, "--special", "<ab>", old=fixtures / "model-v1")
    stored = (fixtures / "new-tokens-v1/new_tokens.json").read_bytes()
    assert (folder / "out/new_tokens.json").read_bytes() == stored
    train()
    assert not (folder / "out/new_tokens.json").exists()


def test_an_extension_on_ray_has_the_same_files(old, cluster):
    flags = ["train", "corpus.txt", "new.txt", "--from", "old", "--add", 50, "--split-size", 2000]
    run(*flags, "-o", "threads")
    run_cli(*flags, "-o", "ray", "--address", cluster.address)
    assert run_record("ray")["engine"] != run_record("threads")["engine"]
    assert tokenizer_files("ray") == tokenizer_files("threads")


def test_several_additions_make_several_sizes(old):
    run("train", "new.txt", "--from", "old", "--add", "5,10", "-o", "out")
    sizes = [len(old) + 5, len(old) + 10]
    assert [ray_bpe.load(f"out/{size}").vocab_size for size in sizes] == sizes


def test_extending_ranks_needs_to_know_the_free_ids(folder):
    train(output="old")
    ranks, flags = "old/tokenizer.tiktoken", ["--add", 10, "--pattern", "gpt2"]
    for more in [], ["--pad-token", "<pad>"]:
        with pytest.raises(RayBpeError, match=r"--special-id, or pass --first-new-id.*399"):
            extend(*flags, *more, old=ranks)
    assert not list(folder.glob("out*"))
    new = extend(*flags, "--first-new-id", 655, "--pad-token", "<pad>", old=ranks)
    assert sorted(new.vocab.values()) == [*range(399), *range(655, 665)]
    assert extend(*flags, "--special", "<s>", old=ranks).special_tokens == {"<s>": 399}


def test_like_takes_all_but_the_vocabulary(old):
    ours = train("--like", "old")
    assert ours.vocab_size == 400
    assert ours.special_tokens == {"<s>": 0, "</s>": 1, "<mask>": 398, "<pad>": 399}
    assert (ours.steps, ours.normalize) == (PRESETS["smollm2"].steps, "nfc")
    assert_used_alike(AutoTokenizer.from_pretrained("out"), old)


def test_what_is_given_overrides_like(old):
    ours = train("--like", "old", "--pattern", "o200k", "--bos-token", "<b>", "--add-bos")
    assert (ours.pattern, ours.normalize) == (PRESETS["o200k"].steps[0], "nfc")
    assert ours.decode(ours.encode("a", add_special_tokens=True)) == "<b>a</s>"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"steps": ["a"], "pattern": "gpt2"}, "both pattern and steps"),
        ({"steps": ["a", "("]}, "not a regular expression"),
        ({"normalize": "NFC"}, "did you mean 'nfc'"),
        ({"add_bos": True}, "--bos-token"),
        ({"pad_token": "_"}, "single byte"),
        ({"added_tokens": [END]}, "is a special token"),
        ({"chat_template": "absent.jinja"}, "absent.jinja"),
        ({"chat_template": "broken.jinja"}, "not valid Jinja at line 2"),
        ({"add": 5, "vocab_size": None}, "--from"),
        ({"special_token_ids": {"<s>": 5}}, "--from or --like"),
        ({"from_tokenizer": "old", "special_token_ids": ["<s>"]}, "not TOKEN=ID"),
        ({"from_tokenizer": "old", "like": "old"}, "keep one"),
        ({"from_tokenizer": "old", "add": 5}, "keep one"),
        ({"from_tokenizer": "old", "add": "10,000", "vocab_size": None}, "commas"),
        ({"from_tokenizer": "old", "add": 1, "vocab_size": None, "reserved": 2}, "use 2 or more"),
        ({"from_tokenizer": "old", "specials_first": True}, "drop --specials-first"),
        ({"from_tokenizer": "old", "first_new_id": 258}, "ids below 259"),
        ({"from_tokenizer": "old", "normalize": "nfc"}, "leave out --normalize"),
    ],
)
def test_a_wrong_setting_names_its_cause(settings, cause, folder):
    (folder / "broken.jinja").write_text("{% generation %}{% endgeneration %}\n{% for %}")
    (folder / "old").symlink_to(ROOT / "tests/fixtures/model-v1")
    with pytest.raises(RayBpeError, match=cause):
        ray_bpe.train("corpus.txt", output="out", **{"vocab_size": 300} | settings)
    assert not (folder / "out").exists()


def test_the_manuals_loading_code_follows_a_retraining():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/formats.md").read_text("utf-8"), re.S)[1]
    text = "import the module, and return"
    for size in 260, 400:
        ids, loaded = train(size=size).encode(text), {}
        exec(code, loaded)
        assert loaded["encoding"].encode(text) == loaded["auto"].encode(text) == ids


def test_an_extensions_template_adds_the_new_bos_token(corpus, tmp_path):
    ray_bpe.train(corpus, vocab_size=300, bos_token="<s>", add_bos=True, output=tmp_path / "a")
    extended = ray_bpe.train(corpus, from_tokenizer=tmp_path / "a", add=10, bos_token="<b>")
    assert extended.encode("", add_special_tokens=True) == [extended.special_tokens["<b>"]]
