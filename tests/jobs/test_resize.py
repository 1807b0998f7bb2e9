"""`ray-bpe resize`, against safetensors, torch and transformers."""

import json
import re
import shlex
from pathlib import Path

import fsspec
import pytest

import ray_bpe
from ray_bpe.errors import ConfigError, FormatError, MissingFileError
from ray_bpe.jobs import resize

from format_cases import handmade, save
from helpers import END, ROOT, invoke, unavailable

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JAPANESE = "東京の天気は晴れです。明日は雨が降るでしょう。コンピュータで日本語の文章を書きます。"
ENGLISH = "Quibblewick's 1234 frobnicators:\n\tdef f(x): return x ** 2  # ~done\r\n"
OLD = handmade([("a", "b"), ("c", "d"), ("e", "f")]).with_specials([END, "<s>"])
NEW = handmade([("c", "d"), ("e", "f"), ("cd", "ef"), ("cdef", "x")]).with_specials(["<s>", END])
PIECES = [*([i] for i in range(256)), [257], [258], [257, 258], [257, 258, 120], [260], [259]]


@pytest.fixture(scope="module")
def torch():
    try:
        import torch
    except ImportError:
        unavailable("torch is missing: pip install --group consumers")
    return torch


def saved(folder, kind="phi", dtype="float32", shard="1GB", rows=264, **settings):
    """Its hidden layers and its positions are as many as its rows, and more than its tokens."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "bos_token_id": 260,
        "eos_token_id": 259,
        "max_position_embeddings": rows,
    } | settings
    settings |= {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=rows, intermediate_size=rows, **settings)
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model.generation_config.suppress_tokens = [256, 258]
    model.generation_config.eos_token_id = [259, 257]
    model.save_pretrained(folder / "old", max_shard_size=shard)
    save(OLD, folder / "old")
    save(NEW, folder / "tokenizer")
    return model


def run(folder, **settings):
    settings = {"tokenizer": folder / "tokenizer", "output": folder / "new"} | settings
    ray_bpe.resize(folder / "old", **settings)


@pytest.mark.parametrize(
    ("kind", "dtype", "shard"),
    [("phi", "bfloat16", "5kB"), ("gpt2", "float16", "1GB"), ("llama", "float32", "5kB")],
)
def test_rows_are_kept_or_are_means(torch, tmp_path, kind, dtype, shard):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    before = saved(tmp_path, kind, dtype, shard).state_dict()
    run(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "new", dtype="auto")
    for name, tensor in model.state_dict().items():
        expected = before[name]
        if re.search("embed_tokens|wte|lm_head", name):
            means = [expected[pieces].double().mean(0) for pieces in PIECES]
            expected = torch.stack(means).to(expected.dtype)
        assert tensor.dtype == expected.dtype and torch.equal(tensor, expected), name
    config, generation = model.config, model.generation_config
    assert (config.vocab_size, config.bos_token_id, config.eos_token_id) == (262, 260, 261)
    assert (generation.eos_token_id, generation.suppress_tokens) == ([261, 256], [257])
    assert AutoTokenizer.from_pretrained(tmp_path / "new")(f"cdef{END}").input_ids == [258, 261]
    if shard == "5kB":
        index = json.loads((tmp_path / "new/model.safetensors.index.json").read_bytes())
        assert index["metadata"]["total_size"] == sum(p.nbytes for p in model.parameters())
        assert index["metadata"]["total_parameters"] == model.num_parameters()


def test_pieces_are_pruned_and_extended(torch, corpus, tmp_path):
    from safetensors.torch import load_file

    (japanese := tmp_path / "ja.txt").write_text(JAPANESE, "utf-8")
    model = saved(tmp_path, "llama", rows=500, bos_token_id=1, eos_token_id=2)
    settings = {"sentencepiece": "llama2", "overwrite": True}
    old = ray_bpe.train(corpus, vocab_size=500, output=tmp_path / "old", **settings)
    ray_bpe.prune(tmp_path / "old", corpus, vocab_size=450, output=tmp_path / "pruned")
    settings = {"from_tokenizer": tmp_path / "pruned", "output": tmp_path / "both"}
    new = ray_bpe.train(japanese, add=50, **settings)
    run(tmp_path, tokenizer=tmp_path / "both")
    before, after = (
        model.lm_head.weight,
        load_file(tmp_path / "new/model.safetensors")["lm_head.weight"],
    )
    assert all(torch.equal(after[i], before[old.vocab[t]]) for t, i in new.vocab.items() if i < 450)
    pieces = [old.vocab[b"<0x%02X>" % byte] for byte in "東".encode()]
    torch.testing.assert_close(after[new.vocab["東".encode()]], before[pieces].mean(0))


def test_a_stopped_run_is_finished_and_a_finished_one_is_kept(torch, tmp_path, monkeypatch):
    saved(tmp_path, shard="5kB")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(resize, "_as_json", lambda _: 1 / 0)
        run(tmp_path)
    assert not (tmp_path / "new/config.json").exists()
    run(tmp_path)
    with pytest.raises(ConfigError, match="pass --overwrite"):
        run(tmp_path)
    with pytest.raises(ConfigError, match="to start from"):
        run(tmp_path, output=tmp_path / "old", overwrite=True)
    saved(other := tmp_path / "other")
    run(other, output=tmp_path / "new", overwrite=True)
    assert [file.name for file in tmp_path.glob("new/*.safetensors*")] == ["model.safetensors"]
    monkeypatch.setattr(resize, "CHUNK_BYTES", 1000)
    run(other, output=(url := f"memory://{tmp_path.name}"))
    with fsspec.open(f"{url}/model.safetensors") as file:
        assert file.read() == (tmp_path / "new/model.safetensors").read_bytes()


def test_what_would_give_a_wrong_model_is_refused(torch, tmp_path):
    from safetensors.torch import load_file, save_file

    saved(tmp_path, pad_token_id=256)
    with pytest.raises(FormatError, match="pad_token_id has the id 256, whose token"):
        run(tmp_path)
    saved(tmp_path)
    whole = (file := tmp_path / "old/model.safetensors").read_bytes()
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    head = tensors.pop("lm_head.weight")
    for more, message in ({}, "lack a table"), ({"lm_head.weight": head.char()}, "quantized"):
        save_file(tensors | more, file)
        with pytest.raises(FormatError, match=message):
            run(tmp_path)
    for content in whole[:-1], b"version https://git-lfs.github.com/spec/v1\n", b"":
        file.write_bytes(content)
        with pytest.raises(FormatError, match="cut short, or is no safetensors file"):
            run(tmp_path)
    file.rename(file.with_name("pytorch_model.bin"))
    with pytest.raises(MissingFileError, match=r"has no model\.safetensors"):
        run(tmp_path)
    assert not (tmp_path / "new").exists()


def test_the_guide_teaches_smollm2_japanese_and_leaves_ascii_alone(torch, tmp_path, monkeypatch):
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        original = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:
        unavailable(f"{SMOL} cannot be downloaded: {type(error).__name__}")
    monkeypatch.chdir(tmp_path)
    Path(SMOL).parent.mkdir()
    Path(SMOL).symlink_to(original)  # which spares a second download
    for folder in map(Path, ("data/ja", "held-out/en")):
        folder.mkdir(parents=True)
        (folder / "text.txt").write_text((ENGLISH + JAPANESE * (folder.name == "ja")) * 9, "utf-8")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guide.md").read_text("utf-8"), re.DOTALL)
    commands = next(block for block in blocks if SMOL in block).replace("\\\n", "").splitlines()
    *_, compared = (invoke(*shlex.split(command)[1:]) for command in commands)
    assert len(commands) == 3 and "0 of 18 lines get other tokens" in compared

    old, new = map(AutoTokenizer.from_pretrained, (original, "smol-ja"))
    chat = [{"role": "user", "content": ENGLISH + (ROOT / "LICENSE").read_text()[:100]}]
    ids = old.apply_chat_template(chat, return_dict=False)
    assert new.apply_chat_template(chat, return_dict=False) == ids
    assert len(new(JAPANESE).input_ids) < len(old(JAPANESE).input_ids) / 4
    with torch.no_grad():
        before, after = (
            AutoModelForCausalLM.from_pretrained(at, dtype=torch.float32)(
                torch.tensor([ids])
            ).logits
            for at in (original, "smol-ja")
        )
    assert after.shape[-1] == len(new) > len(old)
    torch.testing.assert_close(after[..., : len(old)], before)
