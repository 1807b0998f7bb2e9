"""Random options and texts for SentencePiece's BPE, and that library as their oracle."""

import io
import os

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import ray_bpe

from wheels import from_wheel

CASES = range(int(os.environ.get("RAY_BPE_SENTENCEPIECE_CASES", 18)))
# Scripts, digits, marks, and what its normaliser or trainer treats specially.
ATOMS = [
    *"aaabbbcAB", *"ab", *"  " * 5, *"112.,", "ab", "the", "  ", "    ", "\t", "▁", "é", "e\u0301",
    "\u0301", *"жжя", *"日本のカー", "１", "٣", "ﬁ", "¨", "\u3000", "\u200b", "\x01", "\x1f", "\r",
    "\0", "😀", "\U00010d00", "<s>", "</s>", "<0x41>", "<u>", "||", "\u1112\u1161",
]  # fmt: skip
SWITCHES = (
    *("add_dummy_prefix", "remove_extra_whitespaces", "treat_whitespace_as_suffix"),
    *("split_by_unicode_script", "split_by_number", "split_by_whitespace", "split_digits"),
    *("allow_whitespace_only_pieces", "byte_fallback"),
)
CHOICES = {
    "normalization_rule_name": ["identity"] * 4 + ["nmt_nfkc", "nfkc", "nmt_nfkc_cf", "nfkc_cf"],
    "max_sentencepiece_length": [2, 3, 5, 16, 16],
    "character_coverage": [0.98, 0.99, 0.9995, 1.0],
    "max_sentence_length": [30, 4192, 4192],
    "required_chars": ["", "", "😀"],
    "pretokenization_delimiter": ["", "", "||"],
    "control_symbols": [[], [], ["<u2>", "th"]],
    "user_defined_symbols": [[], [], ["<u>"], ["▁▁", "\t", "ﬁ", "a,b"], ["</s>", "b▁a", "a b"]],
    "unk_surface": [" \u2047 ", "?"],
}
LLAMA_2 = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "split_digits": True,
    "allow_whitespace_only_pieces": True,
    "character_coverage": 0.99995,
    "byte_fallback": True,
}
IDS = [{}, {}, {"pad_id": 0, "unk_id": 3}, {"bos_id": -1, "eos_id": 9, "unk_piece": "<?>"}]


def random_text(rng, most=25, atoms=ATOMS):
    return "".join(rng.choices(atoms, k=rng.randint(0, most)))


def random_options(rng):
    options = {key: rng.random() < 0.5 for key in SWITCHES}
    return options | {key: rng.choice(some) for key, some in CHOICES.items()} | rng.choice(IDS)


def random_lines(rng):
    """Each has every kind of trouble, but a CR at its end, which only a file would keep."""
    lines = [random_text(rng).rstrip("\r") for _ in range(400)]
    return [*lines, "a😀", "the ▅ the"]


def size_for(rng, options):
    """It leaves SentencePiece no need for pairs that count 0."""
    return 256 * options.get("byte_fallback", False) + rng.randint(70, 130)


def their_model(sentences, vocab_size, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=(file := io.BytesIO()),
        model_type="bpe",
        vocab_size=vocab_size,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return file.getvalue()


def processor(data):
    return sentencepiece.SentencePieceProcessor(model_proto=data)


def pieces_of(data):
    return [(p.piece, p.score, p.type) for p in ModelProto.FromString(data).pieces]


def opened(data, folder, name="any.name"):
    (folder / name).write_bytes(data)
    return ray_bpe.load(folder / name)


def written(lines, file):
    file.write_bytes("\n".join(lines).encode())
    return file


def mistral_model(name="tokenizer.model.v1"):
    return from_wheel("mistral-common==1.13.1") / "mistral_common/data" / name
