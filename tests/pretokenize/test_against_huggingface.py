"""Under every preset, training and encoding agree with Hugging Face.

Set RAY_BPE_TEXT to a UTF-8 file with <|endoftext|> between documents, to run them on that instead.
"""

import json
import os
import unicodedata
from pathlib import Path

import pytest
import tokenizers
from tokenizers import pre_tokenizers

import ray_bpe
from ray_bpe.formats.dialects import to_huggingface
from ray_bpe.pretokenize.patterns import PRESETS

from helpers import END

PROSE = """\
Der Zug nach Zürich fährt um 14:35 Uhr, und die Rückfahrt kostet 1.284,50 €. Grüße!
L'été dernier, nous étions à Besançon ; c'était déjà la troisième fois depuis 2019.
Hôm nay trời đẹp, chúng tôi đi dạo quanh hồ và uống cà phê sữa đá.
Вчера шёл дождь, и мой брат всё утро читал новый учебник на 320 страниц.
Το πλοίο φεύγει αύριο το πρωί από τον Πειραιά για την Κρήτη.
وصل القطار إلى المحطة في الساعة ١٠:٤٥، وكان الجوُّ جميلاً.
आज सुबह हम बाज़ार गए और १२३४ रुपये की किताबें ख़रीदीं।
今天下午3点，我们在北京大学图书馆讨论了Python程序的性能。
明日はデパートでパンとコーヒーを買って、１２時に駅で会いましょう。
오늘 저녁에는 친구들과 함께 한강에서 자전거를 탔습니다.
วันนี้อากาศร้อนมาก เราจึงไปว่ายน้ำที่ทะเล 🙂👍🏽
"""


@pytest.fixture(scope="module")
def documents(real_documents):
    if path := os.environ.get("RAY_BPE_TEXT"):
        return Path(path).read_bytes().decode().split(END)
    return [real_documents[3][:15_000], PROSE * 5, unicodedata.normalize("NFD", PROSE) * 4]


def their_steps(preset):
    if preset == "smollm2":  # as its own file has them
        return [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    patterns = (tokenizers.Regex(to_huggingface(step)) for step in PRESETS[preset].steps)
    return [
        *(pre_tokenizers.Split(pattern, "isolated") for pattern in patterns),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]


def their_merges(documents, preset, normalize, size):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    if normalize:
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(their_steps(preset))
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[END],
        show_progress=False,
    )
    tokenizer.train_from_iterator(documents, trainer)
    return json.loads(tokenizer.to_str())["model"]["merges"]


@pytest.mark.parametrize("normalize", [None, "nfc"])
@pytest.mark.parametrize("preset", PRESETS)
def test_merges_and_ids_equal_hugging_faces(preset, normalize, documents, tmp_path):
    text, output = END.join(documents).encode(), tmp_path / "out"
    size = min(len(text) // 30, 20_000)
    (tmp_path / "corpus.txt").write_bytes(text)
    ray_bpe.train(
        tmp_path / "corpus.txt",
        output=output,
        vocab_size=size,
        pattern=preset,
        normalize=normalize,
        initial_alphabet="byte_level",
        split_size=len(text) // 7,  # so that documents are cut
        workers=1,
        no_checkpoint=True,
    )
    exported = tokenizers.Tokenizer.from_file(str(output / "tokenizer.json"))
    merges = json.loads(exported.to_str())["model"]["merges"]
    assert len(merges) == size - 257
    assert merges == their_merges(documents, preset, normalize, size)
    ours = ray_bpe.load(output)
    for document, theirs in zip(documents, exported.encode_batch_fast(documents), strict=True):
        assert ours.encode(document) == theirs.ids
