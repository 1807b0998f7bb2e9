import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ray_bpe
from ray_bpe.tokenizer import encoder
from ray_bpe.tokenizer import tokenizer as batches
from ray_bpe.tokenizer.encoder import SHORT_CHARACTERS

import naive
from helpers import END, spelled
from texts import hard_text


@pytest.fixture(scope="module")
def tokenizer(corpus):
    return ray_bpe.train(corpus, vocab_size=600)


@pytest.fixture(scope="module")
def unicode_tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("unicode") / "text.txt"
    path.write_text("中文 é 😀😀 中文 हिन्दी Ⅳ 丁" * 3 + " 七 上", "utf-8")
    return ray_bpe.train(path, vocab_size=275, unit="unicode", primary_vocab_ratio=0.5)


def test_any_text_round_trips(tokenizer, unicode_tokenizer, rng):
    for _ in range(300):
        text = hard_text(rng, extra=[END, "import", "丁"])
        for each in (tokenizer, unicode_tokenizer):
            assert each.decode(each.encode(text)) == text
            assert each.decode_bytes(np.array(each.encode(text), np.uint16)) == text.encode()


def test_encoding_applies_merges_by_rank(tokenizer, real_documents):
    text, vocab, merges = real_documents[3][:1500], tokenizer.vocab, spelled(tokenizer)
    words = naive.pretokens(text, tokenizer.pattern)
    assert tokenizer.encode(text) == [
        vocab[token] for word in words for token in naive.encode(word.encode(), merges)
    ]


def test_words_of_every_length_merge_by_rank_side_by_side(rng):
    """Short and long words find their best pair differently, and share groups of 32."""
    rules, symbols = {}, list(b"abc")
    while len(rules) < 60:
        pair = rng.choice(symbols[:12]), rng.choice(symbols[:12])
        if pair not in rules:
            symbols.append(rules.setdefault(pair, 256 + len(rules)))
    words = ["".join(rng.choices("abc", k=length)) for length in rng.sample(range(230), 230)]
    expected = [list(word.encode()) for word in words]
    for (left, right), result in rules.items():
        spelled_pair = chr(left) + chr(right)
        words_as_text = ("".join(map(chr, ids)) for ids in expected)
        expected = [list(map(ord, w.replace(spelled_pair, chr(result)))) for w in words_as_text]
    assert ray_bpe.Tokenizer.from_merges(rules, pattern=None).encode_batch(words) == expected


def test_specials_become_ids_unless_asked_for_as_text(tokenizer):
    assert tokenizer.encode(f"a{END}") == [97, 599]
    plain = tokenizer.encode(f"a{END}", specials_as_text=True)
    assert 599 not in plain
    assert tokenizer.decode(plain) == f"a{END}"
    assert tokenizer.encode_batch(["", f"a{END}", ""], specials_as_text=True) == [[], plain, []]


def test_a_million_spaces_train_and_encode(tmp_path):
    text = " " * 1_100_000 + "x"
    (tmp_path / "spaces.txt").write_text(text)
    tokenizer = ray_bpe.train(tmp_path / "spaces.txt", vocab_size=275)
    ids = tokenizer.encode(text)
    assert len(ids) < 30
    assert tokenizer.decode(ids) == text


def test_decoding_replaces_invalid_utf8(tokenizer):
    assert tokenizer.decode([97, 0x80]) == "a\ufffd"
    assert tokenizer.decode_bytes([97, 0x80]) == b"a\x80"


@pytest.mark.parametrize("ids", [[600], [-1], [1, -2], [1, 2**70], [1.0], [[1]]])
def test_an_unknown_id_is_a_clear_error(tokenizer, ids):
    with pytest.raises(ray_bpe.RayBpeError, match=r"no id|list of integers"):
        tokenizer.decode(ids)


def test_a_lone_surrogate_is_a_clear_error(tokenizer):
    with pytest.raises(ray_bpe.RayBpeError, match="surrogate at index 2"):
        tokenizer.encode("ab\ud800")


def test_threads_processes_and_a_full_cache_change_nothing(tokenizer, real_documents, monkeypatch):
    expected = tokenizer.encode_batch(real_documents)
    monkeypatch.setattr(encoder, "_MAX_CACHE_BYTES", 100_000)
    copy = pickle.loads(pickle.dumps(tokenizer))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(copy.encode, real_documents)) == expected


@pytest.mark.parametrize("threads", [None, 1, 3])
def test_a_batch_in_blocks_gives_each_texts_ids(tokenizer, real_documents, threads, monkeypatch):
    monkeypatch.setattr(batches, "_BLOCK_CHARACTERS", 3000)
    texts = ["", *real_documents[:60], "", f"a{END}", ""]
    expected = list(map(tokenizer.encode, texts))
    assert tokenizer.encode_batch(iter(texts), threads=threads) == expected
    arrays = tokenizer.encode_batch_to_numpy(iter(texts), threads=threads)
    assert [array.tolist() for array in arrays] == expected
    with pytest.raises(ray_bpe.RayBpeError, match="surrogate at index 2"):
        tokenizer.encode_batch([*texts, "ab\ud800", *texts], threads=threads)


@pytest.mark.parametrize("threads", [0, -1, 1.5])
def test_a_batch_needs_a_whole_number_of_threads(tokenizer, threads):
    with pytest.raises(ray_bpe.RayBpeError, match="whole number"):
        tokenizer.encode_batch(["a"], threads=threads)


@pytest.mark.parametrize("length", [1, 63, 64, 65, 1001, SHORT_CHARACTERS, SHORT_CHARACTERS + 1])
def test_what_the_buffers_held_before_changes_nothing(tokenizer, length, rng):
    texts = ["".join(rng.choices(each, k=length)) for each in ("😀", "é世 a", "the 'l\n", "<| a")]
    texts += [text[1:] for text in texts] + [texts[2][len(END) :] + END]
    assert list(map(tokenizer.encode, texts)) == tokenizer.encode_batch(texts)


def test_lists_keep_their_ids_when_the_tokenizer_is_gone():
    tokenizer = ray_bpe.Tokenizer.from_merges({(97, 97): 1000})
    (ids,) = tokenizer.encode_batch(["aa " * 500])
    number = ids[0]
    del tokenizer
    gc.collect()
    assert ids == [1000, 32] * 500
    held = sys.getrefcount(number)
    ids.clear()
    assert (held, sys.getrefcount(number)) == (502, 2)
