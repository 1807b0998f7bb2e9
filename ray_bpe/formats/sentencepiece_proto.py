"""The messages of SentencePiece's `.model`, as far as BPE needs them.

They are described here, in a pool of their own, so that `protobuf` needs no generated code.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
MODEL_TYPES = {1: "Unigram", 2: "BPE", 3: "word", 4: "character"}
BPE = 2

# By number: the name, the type, and any default. A type in brackets is repeated.
_MESSAGES: dict[str, dict[int, tuple[str, ...]]] = {
    "Piece": {1: ("piece", "bytes"), 2: ("score", "float"), 3: ("type", "int32", "1")},
    "Normalizer": {
        1: ("name", "string"),
        2: ("precompiled_charsmap", "bytes"),
        3: ("add_dummy_prefix", "bool", "true"),
        4: ("remove_extra_whitespaces", "bool", "true"),
        5: ("escape_whitespaces", "bool", "true"),
    },
    "Trainer": {
        3: ("model_type", "int32", "1"),
        4: ("vocab_size", "int32", "8000"),
        10: ("character_coverage", "float", "0.9995"),
        18: ("max_sentence_length", "int32", "4192"),
        20: ("max_sentencepiece_length", "int32", "16"),
        21: ("split_by_unicode_script", "bool", "true"),
        22: ("split_by_whitespace", "bool", "true"),
        23: ("split_by_number", "bool", "true"),
        24: ("treat_whitespace_as_suffix", "bool"),
        25: ("split_digits", "bool"),
        26: ("allow_whitespace_only_pieces", "bool"),
        30: ("control_symbols", "[string]"),
        31: ("user_defined_symbols", "[string]"),
        35: ("byte_fallback", "bool"),
        36: ("required_chars", "string"),
        40: ("unk_id", "int32", "0"),
        41: ("bos_id", "int32", "1"),
        42: ("eos_id", "int32", "2"),
        43: ("pad_id", "int32", "-1"),
        44: ("unk_surface", "string", " \u2047 "),
        45: ("unk_piece", "string", "<unk>"),
        46: ("bos_piece", "string", "<s>"),
        47: ("eos_piece", "string", "</s>"),
        48: ("pad_piece", "string", "<pad>"),
        53: ("pretokenization_delimiter", "string"),
    },
    "Model": {
        1: ("pieces", "[Piece]"),
        2: ("trainer_spec", "Trainer"),
        3: ("normalizer_spec", "Normalizer"),
        5: ("denormalizer_spec", "Normalizer"),
    },
}
TRAINER_FIELDS = tuple(name for name, *_ in _MESSAGES["Trainer"].values())


def _model_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="sentencepiece", syntax="proto2")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, (name, spelled, *default) in fields.items():
            field: Any = described.field.add(name=name, number=number)
            kind = spelled.strip("[]")
            field.label = field.LABEL_OPTIONAL if kind == spelled else field.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if default:
                (field.default_value,) = default
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


ModelProto = _model_class()
