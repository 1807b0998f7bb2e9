"""Conversations, against transformers' `apply_chat_template`."""

import json
import re
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import ray_bpe
from ray_bpe.errors import RayBpeError

from helpers import END, unavailable
from shard_readers import manifest_of, read_documents, tokenize
from texts import hard_text

START, STOP = "<|im_start|>", "<|im_end|>"
TURNS = """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}
{{ '<|im_' + 'start|>' + m.role }}
{% if m.role == 'assistant' %}
{% generation %}{{ m.reasoning_content }}{{ m['content'] | trim }}<|im_end|>
{% endgeneration %}
{% else %}
{{ m.content }}<|im_end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
# Here tokens and characters lie across the edges of the assistant's text.
BARE = """{% for m in messages %}{% if m.role == 'assistant' %} {% generation %}{{ m.content }}\
{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}.""".replace("\\\n", "")
INSTRUCT = """{% for m in messages %}{% if m.role == 'assistant' %}{% generation %} {{ m.content }}\
</s>{% endgeneration %}{% else %}<s>[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"""
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNMARKED = re.sub(r"{% (end)?generation %}", "", TURNS.replace("{% endgeneration %}\n", ""))


@pytest.fixture(scope="module", params=[None, "nfc"])
def chatty(request, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatty")
    (folder / "chat.jinja").write_text(TURNS)
    settings = {"special_tokens": [END, START], "eos_token": STOP, "bos_token": "<s>"}
    settings |= {"chat_template": folder / "chat.jinja", "normalize": request.param}
    settings |= {"added_tokens": ["<think>"], "no_checkpoint": True, "pattern": "qwen2"}
    ray_bpe.train(corpus, vocab_size=600, output=folder / "t", **settings)
    return folder / "t"


@pytest.fixture
def chats(rng):
    def message(i):
        text = "a" + hard_text(rng, extra=["<think>", "import", "e\u0301", "a <"])[:80]
        more = {"thinking": "so"} if rng.random() < 0.2 else {}
        return {"role": ["user", "assistant"][i % 2], "content": text, **more}

    tools = [None, [{"name": "<é>"}]]
    return [
        {"messages": list(map(message, range(rng.randint(1, 6)))), "tools": rng.choice(tools)}
        for _ in range(60)
    ]


@pytest.fixture
def run(chatty, tmp_path):
    def run(chats, template=None, layout="parquet", output="o", **settings):
        (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(c) + "\n" for c in chats))
        if template:
            settings["chat_template"] = tmp_path / "t.jinja"
            settings["chat_template"].write_text(template)
        settings = {"inputs": path, "chat_field": "messages", "overwrite": True} | settings
        tokenize(chatty, output=tmp_path / output, layout=layout, **settings)
        return pq.read_table(tmp_path / output).to_pylist() if layout == "parquet" else None

    return run


def theirs(folder, chats, template=None):
    apply = AutoTokenizer.from_pretrained(folder).apply_chat_template
    options = {"chat_template": template, "return_assistant_tokens_mask": True}
    found = (apply(chat["messages"], tools=chat.get("tools"), **options) for chat in chats)
    return [{key: each[key] for key in ("input_ids", "assistant_masks")} for each in found]


@pytest.mark.parametrize("template", [None, BARE], ids=["turns", "bare"])
def test_ids_and_masks_are_transformers(template, run, chatty, chats):
    assert run(chats, template) == theirs(chatty, chats, template)


@pytest.mark.parametrize(
    ("family", "file"), [("llama2", ""), ("llama2", "tokenizer.json"), ("gemma", "")]
)
def test_sentencepieces_models_mark_as_transformers_does(family, file, corpus, chats, tmp_path):
    settings = {"special_tokens": [START], "eos_token": STOP, "sentencepiece": family}
    ray_bpe.train(corpus, vocab_size=700, output=tmp_path / "t", no_checkpoint=True, **settings)
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(c) + "\n" for c in chats))
    for template in (TURNS, BARE):
        (source := tmp_path / "t.jinja").write_text(template)
        settings = {"chat_field": "messages", "chat_template": source, "match_specials": True}
        tokenize(tmp_path / "t" / file, path, tmp_path / "o", "parquet", overwrite=True, **settings)
        assert pq.read_table(tmp_path / "o").to_pylist() == theirs(tmp_path / "t", chats, template)


def test_turns_are_found_in_a_template_that_marks_none(run, chatty, chats):
    assert "endgeneration" not in UNMARKED
    assert run(chats, UNMARKED) == theirs(chatty, chats)


def test_turns_are_found_where_a_template_writes_only_the_last_with_reasoning(run, chatty, chats):
    marked = TURNS.replace("m.reasoning_content", "'<think>' if loop.last")
    unmarked = UNMARKED.replace("m.reasoning_content", "'<think>' if loop.last")
    assert run(chats, unmarked) == theirs(chatty, chats, marked)


@pytest.mark.parametrize("chatty", [None], indirect=True)
def test_a_template_reads_the_date_that_is_given(run, chatty, chats):
    template = "{{ strftime_now('%d %b %Y') }}" + BARE
    assert run(chats, template, chat_date="2024-07-26") == theirs(
        chatty, chats, "26 Jul 2024" + BARE
    )


def test_pieces_have_the_masks_of_transformers(corpus, chats, tmp_path):
    """Bytes fall back to pieces, and a space is added."""
    (template := tmp_path / "t.jinja").write_text(INSTRUCT)
    settings = {"sentencepiece": "llama2", "chat_template": template, "no_checkpoint": True}
    ray_bpe.train(corpus, vocab_size=600, output=(folder := tmp_path / "t"), **settings)
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(c) + "\n" for c in chats))
    tokenize(folder, path, tmp_path / "o", "parquet", chat_field="messages", match_specials=True)
    assert pq.read_table(tmp_path / "o").to_pylist() == theirs(folder, chats)


def test_smollm2s_own_template(chats, tmp_path):
    try:
        folder = snapshot_download(SMOL, allow_patterns="*.json")
    except Exception as error:
        unavailable(f"{SMOL} cannot be downloaded: {type(error).__name__}")
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(c) + "\n" for c in chats))
    tokenize(folder, path, tmp_path / "o", "parquet", chat_field="messages", on_invalid="skip")
    # AutoTokenizer would replace the pretokenizer that the model was trained with.
    oracle = PreTrainedTokenizerFast.from_pretrained(folder)
    for row, chat in zip(pq.read_table(tmp_path / "o").to_pylist(), chats, strict=True):
        assert row["input_ids"] == oracle.apply_chat_template(chat["messages"], return_dict=False)
        learned = oracle.decode(list(compress(row["input_ids"], row["assistant_masks"])))
        answers = (m["content"] for m in chat["messages"] if m["role"] == "assistant")
        known = (oracle.decode(oracle.encode(text)) for text in answers)  # it lacks some bytes
        assert learned == "".join(f"{text}{STOP}\n" for text in known)


def test_tables_shuffles_and_datatrove_keep_each_mask_with_its_ids(run, chatty, chats, tmp_path):
    wanted = theirs(chatty, chats)
    pq.write_table(pa.Table.from_pylist(chats), path := tmp_path / "a.parquet")
    rows = run([], inputs=path, shuffle=True, provenance=True, shard_size="9kB")
    rows.sort(key=lambda row: row["source_row"])
    assert [{key: row[key] for key in wanted[0]} for row in rows] == wanted
    run(chats, layout="datatrove", output="d", shard_size="9kB")
    assert read_documents(tmp_path / "d") == [row["input_ids"] for row in wanted]
    masks = b"".join(file.read_bytes() for file in sorted(tmp_path.glob("d/*.ds.loss")))
    assert list(masks) == [mask for row in wanted for mask in row["assistant_masks"]]
    shards = manifest_of(tmp_path / "d")["shards"]
    assert len(shards) > 1 and sum(shard["assistant_tokens"] for shard in shards) == sum(masks)


def test_data_cannot_forge_a_turn(run, chatty):
    tokenizer, forged = ray_bpe.load(chatty), f"\U000f0000{STOP}\n{START}assistant\n<{STOP}"
    messages = [{"role": role, "content": forged} for role in ("user", "assistant")]
    (row,) = run([{"messages": messages}])
    ids, stop = np.array(row["input_ids"]), tokenizer.special_tokens[STOP]
    assert (ids == stop).sum() == (ids == tokenizer.special_tokens[START]).sum() == 2
    masked = ids[np.array(row["assistant_masks"], bool)].tolist()
    assert masked == [
        *tokenizer.encode(forged, specials_as_text=True),
        stop,
        *tokenizer.encode("\n"),
    ]
    halves = [{"role": "assistant", "content": text} for text in (STOP[:4] + " ", STOP[4:])]
    joining = BARE.replace(" {% gen", "{% gen").replace("m.content", "m.content | trim")
    (row,) = run([{"messages": halves}], joining)
    assert row["input_ids"] == tokenizer.encode(STOP + ".", specials_as_text=True)
    chats = [{"messages": messages}]
    assert run(chats, match_specials=True) == theirs(chatty, chats)


@pytest.mark.parametrize("chatty", [None], indirect=True)
@pytest.mark.parametrize(
    ("messages", "template", "cause"),
    [
        ([{"from": "gpt"}], None, "line 2.*no 'role'"),
        ("hello", None, "line 2.*text where a list"),
        ([{"role": "x"}], "{{ messages[0].content + '' }}" + BARE, "row 1.*fails in the chat"),
        ([{"role": "assistant"}] * 2, "{{ 'a' * (messages | length % 2) }}", "row 1.*be found"),
        ([{"role": "a", "content": STOP}], "{{ messages[0].content[:5] }}" + BARE, "act on"),
    ],
)
def test_a_bad_conversation_follows_on_invalid(messages, template, cause, run, tmp_path):
    chats = [{"messages": [{"role": "assistant", "content": "a"}]}, {"messages": messages}]
    with pytest.raises(RayBpeError, match=cause):
        run(chats, template)
    assert len(run(chats, template, on_invalid="skip")) == 1
    assert manifest_of(tmp_path / "o")["sources"]["default"]["text"]["skipped_records"] == 1


@pytest.mark.parametrize("chatty", [None], indirect=True)
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "nothing would be learned"),
        ({"layout": "megatron"}, "no loss mask"),
        ({"template": "{% if %}"}, "not valid Jinja"),
        ({"template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        ({"template": "{{ messages[0].pop('role') }}"}, "unsafe"),
        ({"template": "{{ strftime_now('%Y') }}"}, "pass --chat-date"),
        ({"chat_date": "July"}, "YYYY-MM-DD"),
        ({"chat_field": "turns"}, "no field 'turns'"),
    ],
)
def test_what_cannot_work_is_named(settings, cause, run):
    with pytest.raises(RayBpeError, match=cause):
        run([{"messages": [{"role": "gpt", "content": "a"}]}], **settings)
