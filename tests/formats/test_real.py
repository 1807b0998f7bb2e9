"""The tokenizers of real models give their makers' ids, before and after an extension.

The files are other people's, so they are fetched into a cache, and a test that cannot have its
file skips. Where no file is to be had, one of the same build is made in the maker's library.
"""

import base64
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import pytest
import tiktoken
import tokenizers
from tokenizers import pre_tokenizers

import ray_bpe
from ray_bpe.formats.vocabulary import unspell
from ray_bpe.pretokenize.patterns import PRESETS

from format_cases import TEXTS, huggingface_of, tokenizers_1_ids
from wheels import from_wheel

NEW_LANGUAGE = "ᎣᏏᏲ, ᏙᎯᏧ? ᏣᎳᎩ ᎦᏬᏂᎯᏍᏗ ᎠᏆᏚᎵᎭ ᎠᏆᏕᎶᏆᏍᏗ. ሰላም ለዓለም፣ እንዴት ናችሁ? 2024 ᏩᏙ!\n"
RARE_BYTES = "\x04\x06a\x1d \U00050000"  # SmolLM2 has no token for some of these
SAMPLES = [
    NEW_LANGUAGE,
    "It's 1234567 o'clock: I'LL say Hello world to HTTPServer/getURL.\r\n\r\n",
    "def f(x):\n        return {'a': x ** 2}  # done\n\n\t\tpass" + " " * 31 + "\n",
    "Съешь ещё этих мягких булок. Việt Nam có 54 dân tộc; cafe\u0301 na\u0308ive ﬁn ①",
    "今日は2024年です。カタカナと漢字mixed文字 한국어 \u1112\u1161\u11ab ภาษาไทย",
    "مرحبا بالعالم ٣٤٥٦ שָׁלוֹם नमस्ते दुनिया १२३४ 👩‍👩‍👧",
    RARE_BYTES,
    *TEXTS,
]

# Parts of the makers' packages are stood in for, which pydantic remarks on.
pytestmark = pytest.mark.filterwarnings("ignore:.*MagicMock")


class Real(NamedTuple):
    file: Path
    encode: Callable  # the maker's, of one text
    given: dict = {}  # noqa: RUF012  # what the file does not store, as arguments of `load`
    with_template: Callable | None = None
    unmatched_specials: dict | None = None  # of a library that never looks for them in text


def makers_module(folder, name, unneeded=()):
    """Import one module of a wheel, without its packages' set-up and their dependencies."""
    parts = name.split(".")
    modules = {other: mock.MagicMock() for other in unneeded}
    for depth in range(1, len(parts)):
        package = modules[".".join(parts[:depth])] = ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(folder.joinpath(*parts[:depth]))]
    sys.modules.update(modules)
    try:
        return importlib.import_module(name)
    finally:
        # transformers looks for mistral_common when it is imported, and fails on a stand-in.
        for stand_in in modules:
            del sys.modules[stand_in]


def llama(version, pattern):
    folder = from_wheel("llama-models==0.3.0")
    file = folder / f"llama_models/llama{version}/tokenizer.model"
    theirs = makers_module(folder, f"llama_models.llama{version}.tokenizer").Tokenizer(file)
    given = {"pattern": pattern, "special_tokens": list(theirs.special_tokens)}
    return Real(
        file, lambda t: theirs.encode(t, bos=False, eos=False, allowed_special="all"), given
    )


def qwen():
    folder = from_wheel("qwen-agent==0.0.34")
    theirs = makers_module(
        folder, "qwen_agent.utils.tokenization_qwen", ["qwen_agent.log"]
    ).tokenizer
    given = {"pattern": "qwen2", "normalize": "nfc", "special_tokens": list(theirs.special_tokens)}
    return Real(folder / "qwen_agent/utils/qwen.tiktoken", theirs.encode, given)


def tekken():
    folder = from_wheel("mistral-common==1.13.1")
    package = "mistral_common.tokens.tokenizers"
    unneeded = [f"{package}.{name}" for name in ("audio", "image", "model_settings_builder")]
    protocols = ("fim.request", "instruct.chunk", "instruct.messages", "instruct.request")
    protocols += ("instruct.tool_calls", "speech.request", "transcription.request")
    unneeded += [f"mistral_common.protocol.{name}" for name in protocols]
    file = folder / "mistral_common/data/tekken_240911.json"
    theirs = makers_module(folder, f"{package}.tekken", unneeded).Tekkenizer.from_file(file)
    specials = {theirs.id_to_piece(i): i for i in range(theirs.num_special_tokens)}
    return Real(
        file,
        lambda text: theirs.encode(text, False, False),
        unmatched_specials=specials,
        with_template=lambda text: theirs.encode(text, True, False),
    )


def of_huggingface(folder):
    theirs = huggingface_of(folder)
    return Real(
        folder,
        lambda text: theirs.encode(text, add_special_tokens=False).ids,
        with_template=lambda text: theirs.encode(text).ids,
    )


def from_hub(repository):
    from huggingface_hub import hf_hub_download

    try:
        files = [
            hf_hub_download(repository, n) for n in ("tokenizer.json", "tokenizer_config.json")
        ]
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded: {type(error).__name__}")
    return of_huggingface(Path(files[0]).parent)


def trained_by_huggingface(patterns, specials=()):
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    theirs.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
    theirs.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900,
        initial_alphabet=byte_level.alphabet(),
        special_tokens=list(specials),
        show_progress=False,
    )
    theirs.train_from_iterator(SAMPLES[1:], trainer)
    return theirs


def like_deepseek(folder):
    ends = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"]
    theirs = trained_by_huggingface(PRESETS["deepseek3"].steps, ends)
    theirs.normalizer = tokenizers.normalizers.Sequence([])
    theirs.add_special_tokens(["<｜place▁holder▁no▁0｜>"])
    theirs.add_tokens(["<think>", "<｜User｜>"])
    theirs.save(str(folder / "tokenizer.json"))
    return of_huggingface(folder)


def like_qwen_3_5(folder):
    theirs = trained_by_huggingface(PRESETS["qwen3.5"].steps)
    theirs.normalizer = tokenizers.normalizers.NFC()
    theirs.add_special_tokens(["<|endoftext|>", "<|im_start|>"])
    theirs.save(str(folder / "tokenizer.json"))
    return of_huggingface(folder)


def of_ranks(file, preset, specials):
    """`specials` maps each name to how far past the ranks its id lies."""
    vocabulary = trained_by_huggingface(PRESETS[preset].steps).get_vocab()
    ranks = {unspell(name): i for name, i in vocabulary.items()}
    file.write_bytes(b"".join(b"%b %d\n" % (base64.b64encode(t), i) for t, i in ranks.items()))
    ids = {name: len(ranks) + distance for name, distance in specials.items()}
    theirs = tiktoken.Encoding(
        preset, pat_str=PRESETS[preset].steps[0], mergeable_ranks=ranks, special_tokens=ids
    )
    given = {"pattern": preset, "special_tokens": ids}
    return Real(file, lambda text: theirs.encode(text, allowed_special="all"), given)


def like_kimi(folder):
    """Its special tokens are listed beside the ranks."""
    real = of_ranks(folder / "tiktoken.model", "kimi", {"[BOS]": 0, "[EOS]": 1, "[PAD]": 255})
    listed = {i: {"content": name} for name, i in real.given["special_tokens"].items()}
    config = {"added_tokens_decoder": listed, "bos_token": "[BOS]", "pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return real._replace(file=folder, given={"pattern": "kimi"})


def like_gpt_oss(folder):
    specials = {"<|endoftext|>": 1, "<|endofprompt|>": 20, "<|reserved_200018|>": 20}
    return of_ranks(folder / "o200k_harmony.tiktoken", "o200k", specials)


REPOSITORIES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "pythia": "EleutherAI/pythia-70m",
    "roberta": "FacebookAI/roberta-base",
}
MODELS = {
    "llama3": lambda _: llama(3, "llama3"),
    "llama4": lambda _: llama(4, "o200k"),
    "qwen2": lambda _: qwen(),
    "tekken": lambda _: tekken(),
    **{name: lambda _, name=name: from_hub(REPOSITORIES[name]) for name in REPOSITORIES},
    "deepseek3": like_deepseek,
    "qwen3.5": like_qwen_3_5,
    "kimi": like_kimi,
    "gpt-oss": like_gpt_oss,
}


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    """The real tokenizer, ours of it, our extension of that, and the extension's folder."""
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "old").mkdir()
    real = MODELS[request.param](folder / "old")
    settings = dict(real.given)
    if isinstance(settings.get("special_tokens"), dict):
        settings["special_token_ids"] = settings.pop("special_tokens")
    (corpus := folder / "corpus.txt").write_text(NEW_LANGUAGE * 3, "utf-8")
    output = folder / "new"
    new = ray_bpe.train(
        corpus, from_tokenizer=real.file, add=40, output=output, no_checkpoint=True, **settings
    )
    return real, ray_bpe.load(real.file, **real.given), new, output


def texts_with(tokens):
    names = sorted(tokens, key=tokens.get)
    return [*SAMPLES, *(f"a  {name} b{name}{name}\n" for name in names[:3] + names[-3:])]


def test_it_gives_its_makers_ids(case):
    real, old, _, _ = case
    named = old.special_tokens | old.added_tokens
    assert real.unmatched_specials in (None, named)
    texts = SAMPLES if real.unmatched_specials else texts_with(named)
    assert old.encode_batch(texts) == list(map(real.encode, texts))
    if real.with_template:
        ids = old.encode_batch(texts, add_special_tokens=True)
        assert ids == list(map(real.with_template, texts))


def test_an_extension_keeps_all_that_was_there(case):
    real, old, new, output = case
    assert new.vocab_size == old.vocab_size + 40
    assert old.vocab.items() <= new.vocab.items()
    for member in (
        "special_tokens",
        "added_tokens",
        "roles",
        "chat_template",
        "steps",
        "normalize",
    ):
        assert getattr(new, member) == getattr(old, member)
    assert len(new.encode(NEW_LANGUAGE)) < len(old.encode(NEW_LANGUAGE)) - 40
    assert new.decode(new.encode(RARE_BYTES)) == RARE_BYTES
    rows = json.loads((output / "new_tokens.json").read_bytes())["tokens"]
    assert [row["id"] for row in rows] == list(range(old.vocab_size, new.vocab_size))
    spelled = {row["id"]: row["old_ids"] for row in rows}
    for text in SAMPLES[:6]:
        assert [i for one in new.encode(text) for i in spelled.get(one, [one])] == real.encode(text)


@pytest.mark.parametrize("case", REPOSITORIES, indirect=True)
def test_auto_tokenizer_takes_an_extension_as_it_took_the_original(case, request):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(REPOSITORIES[request.node.callspec.id])
    ours = AutoTokenizer.from_pretrained(case[3])
    assert ours.special_tokens_map.items() <= theirs.special_tokens_map.items()
    for member in ("bos_token_id", "eos_token_id", "chat_template", "model_max_length"):
        assert getattr(ours, member) == getattr(theirs, member)
    assert ours(SAMPLES[1:3]).input_ids == theirs(SAMPLES[1:3]).input_ids


def exported_texts(new):
    """Hugging Face knows one name for an id."""
    named = new.special_tokens | new.added_tokens
    return texts_with({name: i for name, i in named.items() if new.decode([i]) == name})


def test_hugging_face_gives_the_extensions_ids(case):
    _, _, new, output = case
    texts, theirs = exported_texts(new), huggingface_of(output)
    for adds in (False, True):
        ids = new.encode_batch(texts, add_special_tokens=adds)
        assert ids == [theirs.encode(text, add_special_tokens=adds).ids for text in texts]


def test_tokenizers_1_gives_the_extensions_ids(case):
    _, _, new, output = case
    texts = exported_texts(new)
    (ids,) = tokenizers_1_ids([output], texts)
    assert ids == [new.encode_batch(texts, add_special_tokens=adds) for adds in (False, True)]


def test_whispers_empty_token():
    real = from_hub("openai/whisper-tiny")
    texts = [*SAMPLES, "<|startoftranscript|><|en|> a<|endoftext|>"]
    assert ray_bpe.load(real.file).encode_batch(texts) == list(map(real.encode, texts))


def test_a_list_of_tokens_from_transformers_5_loads_in_both_versions(tmp_path):
    from transformers import AutoTokenizer

    old, new = tmp_path / "old", tmp_path / "new"
    ray_bpe.train(texts=SAMPLES, vocab_size=300, output=old)
    AutoTokenizer.from_pretrained(old, extra_special_tokens=["<x>"]).save_pretrained(old)
    assert json.loads((old / "tokenizer_config.json").read_text())["extra_special_tokens"] == [
        "<x>"
    ]
    ray_bpe.train(texts=SAMPLES, from_tokenizer=old, add=5, output=new)
    assert AutoTokenizer.from_pretrained(new).all_special_ids == [299, 300]
    wheels = map(
        from_wheel, ("transformers==4.57.6", "huggingface-hub==0.36.0", "tokenizers==0.22.1")
    )
    script = "from transformers import PreTrainedTokenizerFast as T\n"
    script += "print(T.from_pretrained('new').all_special_ids)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, wheels))}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path)
    assert json.loads(printed) == [299, 300]
