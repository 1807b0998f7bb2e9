"""The commands and files of docs/guide.md, as they are written, on three made-up languages."""

import contextlib
import json
import random
import re
import shlex
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import ray_bpe

from helpers import END, ROOT, run_cli, run_record
from sentencepiece_cases import LLAMA_2, their_model
from shard_readers import manifest_of, read_documents

LETTERS = {
    "en": "abcdefghijklmnopqrstuvwxyz",
    "ru": "абвгдежзиклмнопрстуфхцчшыэюя",
    "ja": "あいうえおかきくけこさしすせそたちつてと日本語文字",
}
BLOCK = re.compile(r"(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def write_corpus(folder):
    """With enough distinct words for the guide's sizes. Returns the held-out texts."""
    rng, held_out = random.Random(0), {}
    for language, letters in LETTERS.items():
        words = ["".join(rng.choices(letters, k=rng.randint(5, 12))) for _ in range(8000)]
        held_out[language] = " ".join(rng.sample(words, 500))
        documents = [" ".join(rng.choices(words, k=200)) for _ in range(100)]
        for part, text in ("data", END.join(documents)), ("held-out", held_out[language]):
            (folder / part / language).mkdir(parents=True)
            (folder / part / language / "text.txt").write_text(text, "utf-8")
    return held_out


def write_dataset(folder):
    """The same documents, with the columns that the guide filters by."""
    rows = [
        {"text": text, "url": f"{language}/{i}", "language": language, "score": i % 5}
        for language in LETTERS
        for i, text in enumerate(
            (folder / f"data/{language}/text.txt").read_text("utf-8").split(END)
        )
    ]
    (folder / "web").mkdir()
    (folder / "web/README.md").write_text("# A dataset")
    pq.write_table(pa.Table.from_pylist(rows), folder / "web/0.parquet", row_group_size=30)


def write_like_gpt2(folder):
    """Like GPT-2's tokenizer: byte-level, trained on English, with the special token last."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    english = (folder / "held-out/en/text.txt").read_text()
    tokenizer.train_from_iterator([english], vocab_size=600, show_progress=False)
    tokenizer.add_special_tokens([END])
    (folder / "gpt2").mkdir()
    tokenizer.save(str(folder / "gpt2/tokenizer.json"))


def write_like_llama_3(folder):
    """Ranks in a file of the same name. tests/formats/test_real.py extends the real one."""
    file = folder / "meta/llama_models/llama3/tokenizer.model"
    file.parent.mkdir(parents=True)
    file.write_bytes((folder / "first/tokenizer.tiktoken").read_bytes())


def write_like_mistral(folder):
    """A model with its settings. tests/formats/test_sentencepiece.py extends the real one."""
    file = folder / "mistral/mistral_common/data/tokenizer.model.v1"
    file.parent.mkdir(parents=True)
    file.write_bytes(
        their_model((folder / "held-out/en/text.txt").read_text().split(), 600, **LLAMA_2)
    )


# For the programs that download, by their names or by their last arguments.
STAND_INS = {
    "hf": write_like_gpt2,
    "llama-models": write_like_llama_3,
    "mistral-common": write_like_mistral,
}


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    """The folder that it ran in, the held-out texts, and what its last command printed."""
    folder = tmp_path_factory.mktemp("guide")
    held_out = write_corpus(folder)
    write_dataset(folder)
    for name, kind, block in BLOCK.findall((ROOT / "docs/guide.md").read_text("utf-8")):
        if kind in ("yaml", "jinja"):
            (folder / name).write_text(block)
            continue
        if kind == "python":
            with contextlib.chdir(folder):
                exec(block, {})
            continue
        if "SmolLM2" in block:
            continue  # tests/jobs/test_resize.py runs these, on the real model
        program, *args = shlex.split(block.replace("\\\n", ""))
        if stand_in := STAND_INS.get(program) or STAND_INS.get(args[-1]):
            stand_in(folder)
            continue
        assert program == "ray-bpe"
        printed = run_cli(*args, cwd=folder).stdout
        if args[0] == "count":
            shutil.rmtree(folder / "data")
    return folder, held_out, printed


def test_the_tokenizer_like_qwens_and_the_one_like_that(guide):
    folder, held_out, _ = guide
    text = f"<|im_start|>cafe\u0301 123<think>{held_out['ru'][:200]}<|im_end|>"
    for name, size in ("qwen-like", 8064), ("russian", 4096):
        ours = ray_bpe.load(folder / name)
        theirs = tokenizers.Tokenizer.from_file(str(folder / name / "tokenizer.json"))
        assert (ours.vocab_size, ours.normalize) == (size, "nfc")
        assert ours.roles == {"eos_token": "<|im_end|>", "pad_token": END}
        assert ours.chat_template == (folder / "chat.jinja").read_text()
        assert ours.encode(text) == theirs.encode(text).ids
        assert theirs.decode(ours.encode(text)).startswith("café 123<think>")


def test_the_chat_tokenizers_documents_do_not_end_as_turns_do(guide):
    end = ray_bpe.load(guide[0] / "qwen-like").special_tokens[END]
    assert [ids[-1] for ids in read_documents(guide[0] / "en-shards")] == [end] * 100


def test_the_extension_of_ranks_keeps_the_special_ids_free(guide):
    folder, held_out, _ = guide
    old, new = ray_bpe.load(folder / "first"), ray_bpe.load(folder / "llama3-ja")
    assert new.special_tokens == {"<|begin_of_text|>": 3999, "<|end_of_text|>": 4000}
    assert sorted(new.vocab.values()) == [*range(4001), *range(128256, 130256)]
    assert new.encode("", add_special_tokens=True) == [3999]
    assert len(new.encode(held_out["ja"])) < len(old.encode(held_out["ja"])) / 4


def test_the_larger_tokenizer_is_pruned_to_size(guide):
    assert ray_bpe.load(guide[0] / "clean").vocab_size == 4000


def test_the_shards_hold_the_records_that_pass_the_filter(guide):
    folder, _, _ = guide
    rows = pq.read_table(folder / "web/0.parquet").to_pylist()
    rows = [row for row in rows if row["language"] == "en" and row["score"] >= 3]
    theirs = tokenizers.Tokenizer.from_file(str(folder / "web-tokenizer/tokenizer.json"))
    documents = [theirs.encode(row["text"] + END).ids for row in rows]
    assert read_documents(folder / "web-shards") == read_documents(folder / "web-rows") == documents
    urls = pq.read_table(sorted(folder.glob("web-rows/*.parquet")))["url"].to_pylist()
    assert urls == [row["url"] for row in rows]


def test_the_blend_gives_each_source_its_share(guide):
    blends = json.loads(((folder := guide[0] / "blend") / "blend.json").read_text())
    sources = {str(folder / s["name"]): s["source"] for s in manifest_of(folder)["shards"]}
    for words in blends["train"], blends["valid"]:
        shares = dict(zip(map(sources.get, words[1::2]), map(float, words[::2]), strict=True))
        assert shares == {"en": 0.5, "ru": 0.35, "ja": 0.15}
    assert len(read_documents(folder)) == 300


def test_the_mixes_are_those_asked_for(guide):
    folder, _, _ = guide
    weighted = run_record(folder / "weighted")["sources"]
    assert {name: s["multiplier"] for name, s in weighted.items()} == {"en": 1, "ru": 2, "ja": 3}
    shared = run_record(folder / "shared/16000")["sources"]
    sizes = {name: source["multiplier"] * source["bytes"] for name, source in shared.items()}
    shares = {name: size / sum(sizes.values()) for name, size in sizes.items()}
    assert shares == pytest.approx({"en": 0.5, "ru": 0.25, "ja": 0.25}, abs=0.002)


def test_each_size_begins_the_next(guide):
    loaded = [ray_bpe.load(guide[0] / "shared" / size) for size in ("8000", "16000", "32000")]
    assert [tokenizer.vocab_size for tokenizer in loaded] == [8000, 16000, 32000]
    for tokenizer in loaded[:2]:
        assert tokenizer.merges == loaded[2].merges[: len(tokenizer.merges)]


def test_the_extension_keeps_ids_and_merges(guide):
    paths = [guide[0] / name / "tokenizer.json" for name in ("gpt2", "extended")]
    old, new = (json.loads(path.read_text("utf-8"))["model"] for path in paths)
    assert old["vocab"].items() <= new["vocab"].items()
    assert pairs(new)[: len(old["merges"])] == pairs(old)
    extended = tokenizers.Tokenizer.from_file(str(paths[1]))
    assert extended.token_to_id(END) == len(old["vocab"])
    assert sorted(extended.get_vocab().values()) == list(range(56000))


def pairs(model):
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def test_the_comparison_has_hugging_faces_counts(guide):
    folder, held_out, printed = guide
    rows = [line.split() for line in printed.split("\n\n")[0].splitlines()[1:]]
    assert len(rows) == 6 * 4
    assert {row[-1] for row in rows} == {"yes"}
    tokens = {}
    for source, name, _, _, count, *_ in rows[:-6]:
        language = source.removeprefix("held-out/")
        path = folder / name.removesuffix("/tokenizer.json") / "tokenizer.json"
        tokens[name, language] = int(count.replace(",", ""))
        theirs = tokenizers.Tokenizer.from_file(str(path)).encode(held_out[language])
        assert tokens[name, language] == len(theirs.ids)
    assert tokens["extended", "ru"] < tokens["gpt2/tokenizer.json", "ru"] / 2
    assert tokens["weighted", "ja"] < tokens["shared/16000", "ja"]
    assert tokens["weighted", "en"] > tokens["shared/16000", "en"]
    assert (folder / "report.html").read_text("utf-8").count("<polyline") == 6 * 4
