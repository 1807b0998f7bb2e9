"""What a change of vocabulary does to a Hugging Face model's tables and to the ids in its configs.

Tokens are matched by what they spell, so any number of prunings and extensions may lie between.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from ray_bpe.errors import FormatError
from ray_bpe.formats.embedding_maps import old_pieces, same_tokens
from ray_bpe.formats.weights import FLOATS, Weights, mean_of
from ray_bpe.tokenizer.model import Model

# Such tensors may be as long as the vocabulary by chance.
_NO_TABLE = re.compile(r"\.\d+\.(?!embed_tokens|shared_head\.head)|wpe|pos(?:ition|_|\.)")
_IDS_KEY = re.compile(r".*(token_ids?|token_index|suppress_tokens|words_ids|_to_id)|sequence_bias")


class Resizing:
    def __init__(self, old: Model, new: Model, config: dict[str, Any]) -> None:
        texts = config.get("text_config") or config
        if not isinstance(rows := texts.get("vocab_size"), int):
            raise FormatError("its config.json has no vocab_size: name a language model")
        self.rows, self.size = rows, len(new.tokens)
        self._is_untied = (
            config.get("tie_word_embeddings", texts.get("tie_word_embeddings")) is False
        )
        self._is_untied &= "ForCausalLM" in str(config.get("architectures"))
        # A model may have rows that its tokenizer does not name. A gap in the new one keeps them.
        unnamed = (i for i in range(self.size) if not (new.tokens[i] or any(old.tokens[i : i + 1])))
        same = {i: i for i in unnamed} | same_tokens(old, new)
        self.kept = {i: row for i, row in same.items() if row < self.rows}
        self._new_ids = {row: i for i, row in self.kept.items()}
        pieces = old_pieces(old, new, [i for i in range(self.size) if i not in self.kept])
        self._pieces = {i: [row for row in rows if row < self.rows] for i, rows in pieces}
        self._in_use = min(len(old.tokens), self.rows)

    def tables_in(self, files: Iterable[Weights]) -> set[str]:
        """Name the tensors that have a row for each token: embeddings, a head, and its bias."""
        tables = {
            name: tensor
            for file in files
            for name, tensor in file.tensors.items()
            if self.rows in tensor.shape and not _NO_TABLE.search(name)
        }
        for name, tensor in tables.items():
            if tensor.dtype not in FLOATS:
                raise FormatError(f"{name} is quantized: resize the original, and quantize that")
            if tensor.shape.count(self.rows) > 1:
                raise FormatError(
                    f"{name} is square, so its shape does not show what the tokens are"
                )
        if sum(len(tensor.shape) > 1 for tensor in tables.values()) < 1 + self._is_untied:
            raise FormatError(
                f"its weights lack a table of {self.rows:,} tokens that config.json implies: name "
                "a whole model that is not quantized"
            )
        return set(tables)

    def table(self, old: np.ndarray) -> np.ndarray:
        """A token with no old pieces, such as a byte that was missing, gets the mean of all."""
        axis = old.shape.index(self.rows)
        new = old.take([self.kept.get(i, 0) for i in range(self.size)], axis)
        old_rows, new_rows = np.moveaxis(old, axis, 0), np.moveaxis(new, axis, 0)
        average = None if all(self._pieces.values()) else mean_of(old_rows[: self._in_use])
        for i, pieces in self._pieces.items():
            new_rows[i] = mean_of(old_rows[pieces]) if pieces else average
        return np.ascontiguousarray(new)

    def config(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return it with the new size and ids. A part with a vocabulary of its own stays."""
        if settings.get("vocab_size", self.rows) != self.rows:
            return settings
        return {key: self._setting(key, value) for key, value in settings.items()}

    def _setting(self, key: str, value: Any) -> Any:
        if "vocab_size" in key and value == self.rows:
            return self.size
        if key == "forced_decoder_ids" and value:
            return [[position, self._renumbered(key, i)] for position, i in value]
        if key.endswith("suppress_tokens") and value:
            value = [i for i in value if i in self._new_ids]
        if key == "bad_words_ids" and value:
            value = [ids for ids in value if self._new_ids.keys() >= set(ids)] or None
        if _IDS_KEY.fullmatch(key):
            return self._renumbered(key, value)
        return self.config(value) if isinstance(value, dict) else value

    def _renumbered(self, key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._renumbered(key, each) for each in value]
        if isinstance(value, dict):
            return {name: self._renumbered(key, each) for name, each in value.items()}
        if type(value) is not int or not 0 <= value < self.rows:
            return value
        if value not in self._new_ids:
            raise FormatError(
                f"its {key} has the id {value}, whose token the new tokenizer lacks: keep that "
                "token, as `prune --keep-tokens` does"
            )
        return self._new_ids[value]
