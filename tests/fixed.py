"""A small made-up corpus at `fixed://`, whose URLs and stamps are the same on every machine.

Stored fixtures name these files, so they must never change.
"""

import io
import random

import fsspec


def _text(seed):
    generator = random.Random(seed)

    def below(limit):
        return int(generator.random() * limit)

    def word():
        return "".join("etaoinsé"[below(8)] for _ in range(1 + below(6)))

    return "<|endoftext|>".join(" ".join(word() for _ in range(400)) for _ in range(8)).encode()


FILES = {f"corpus/{seed}.txt": _text(seed) for seed in range(2)}
SPLITS_BEFORE_THE_STOP = 2
_RUN = {"vocab_size": 300, "split_size": 5000, "checkpoint_interval": 0, "workers": 1}
SETTINGS = {
    "whole": _RUN | {"inputs": "fixed://corpus"},
    "custom": _RUN | {"inputs": "fixed://corpus", "regex": r" ?\p{L}{1,4}|\s"},
    "sampled": _RUN
    | {
        "sources": [{"name": "some", "paths": "fixed://corpus", "max_bytes": 18_000}],
        "regex": r" ?\p{L}+|\s",
    },
}
_LANGUAGES = [
    {"name": name, "paths": f"fixed://corpus/{seed}.txt", "parity_ratio": 1}
    for seed, name in enumerate("ab")
]
# What else the second release was run with, by the name of the output.
METHODS = {
    "plain": SETTINGS["whole"],
    "chat": SETTINGS["whole"] | {"normalize": "nfc", "bos_token": "<s>", "add_bos": True},
    "parity": _RUN | {"sources": _LANGUAGES, "parity": True},
    "superwords": SETTINGS["whole"] | {"superwords_after": 280},
    "extended": _RUN | {"inputs": "fixed://corpus", "from_tokenizer": "plain", "vocab_size": 310},
}
SHARDS = {"inputs": "fixed://corpus/0.txt", "shard_size": "9kB"}


class FixedFileSystem(fsspec.AbstractFileSystem):
    protocol = "fixed"

    def ls(self, path, detail=True, **kwargs):
        path = self._strip_protocol(path)
        found = [
            {"name": name, "size": len(data), "type": "file", "etag": "1"}
            for name, data in FILES.items()
            if path in (name, "corpus")
        ]
        found = found if path else [{"name": "corpus", "size": 0, "type": "directory"}]
        return found if detail else [info["name"] for info in found]

    def _open(self, path, mode="rb", **kwargs):
        return io.BytesIO(FILES[self._strip_protocol(path)])


fsspec.register_implementation("fixed", FixedFileSystem, clobber=True)
