"""SentencePiece's normalisation maps, in the form that its models carry.

A map is the size of a trie in bytes, that trie, and then the replacements, each ended by NUL. The
trie is a double array of 32-bit units. The child of a node for the byte c lies at the node's base
XOR c, and has c as its label. If a key ends there, the child for 0 holds its replacement's offset.
"""

import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.jit import Bytes, Int64s, inline
from ray_bpe.kernels.bits import signed, unsigned
from ray_bpe.settings.sentencepiece import MAP_NAMES

_LABEL, _ENDS_A_KEY, _VALUE = 0x800000FF, 1 << 8, 0x7FFFFFFF
NO_RULE = -1


class CharacterMap(NamedTuple):
    units: Int64s  # none for `identity`
    replacements: Bytes

    @staticmethod
    def of(stored: bytes) -> "CharacterMap":
        size = int.from_bytes(stored[:4], "little")
        trie, texts = stored[4 : 4 + size], stored[4 + size :]
        is_sound = size and not size % 1024 and texts.endswith(b"\0")
        if stored and not (is_sound and texts.decode(errors="ignore").encode() == texts):
            raise FormatError("its normalisation map is damaged")
        units = np.frombuffer(trie, "<u4").astype(np.int64)
        return CharacterMap(units, np.frombuffer(texts, np.uint8))

    def replacement(self, key: bytes) -> bytes | None:
        """Return what exactly this text becomes, if it has a rule."""
        node = 0
        for byte in key:
            if (node := self._child(node, byte)) == NO_RULE:
                return None
        if not self.units[node] & _ENDS_A_KEY:
            return None
        start = self.units.take(_base(node, self.units[node]), mode="clip") & _VALUE
        return self.replacements[start:][:256].tobytes().partition(b"\0")[0]

    def ascii_in_keys(self) -> list[int]:
        """List the printable ASCII that may change even where more ASCII follows."""
        nodes = ((byte, self._child(0, byte)) for byte in range(0x20, 0x7F))
        return [
            byte
            for byte, node in nodes
            if node != NO_RULE and (self.units[node] & _ENDS_A_KEY or self._has_ascii_child(node))
        ]

    def _child(self, node: int, byte: int) -> int:
        child: int = _base(node, self.units.item(node)) ^ byte if len(self.units) else 0
        return child if child < len(self.units) and self.units[child] & _LABEL == byte else NO_RULE

    def _has_ascii_child(self, node: int) -> bool:
        labels = np.arange(1, 0x80)
        children = self.units.take(_base(node, self.units[node]) ^ labels, mode="clip")
        return bool((children & _LABEL == labels).any())


def named_map(name: str) -> bytes:
    """The maps come with the package `sentencepiece`, none of whose code is run."""
    if name == "identity":
        return b""
    if name not in MAP_NAMES:
        raise ConfigError(f"only a model has the normalisation map {name!r}: name it with --like")
    package = importlib.util.find_spec("sentencepiece")
    file = package and Path(package.origin or "").parent / "package_data" / f"{name}.bin"
    if not (file and file.exists()):
        raise ConfigError(
            f"the normalisation map {name} comes with SentencePiece: pip install "
            "'sentencepiece>=0.2.3', or set --sentencepiece normalization_rule_name=identity"
        )
    return file.read_bytes()


def _base(node: Any, unit: Any) -> Any:
    return node ^ (unit >> 10) << ((unit & 512) >> 6)


_base_of = inline(_base)


@inline
def longest_rule(rules: CharacterMap, data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return where the replacement of the longest key starts, or NO_RULE, and that key's end.

    A damaged trie gives wrong rules, but never a place outside the arrays or within a character.
    """
    units, texts = rules
    base, found, key_end = _base_of(0, units[0]), NO_RULE, start
    for position in range(start, end):
        byte = signed(data[unsigned(position)])
        node = base ^ byte
        if not byte or node >= len(units) or units[unsigned(node)] & _LABEL != byte:
            break
        base = _base_of(node, units[unsigned(node)])
        if units[unsigned(node)] & _ENDS_A_KEY and base < len(units):
            value = units[unsigned(base)] & _VALUE
            is_whole = position + 1 == end or data[unsigned(position + 1)] & 0xC0 != 0x80
            if is_whole and value < len(texts) and texts[unsigned(value)] & 0xC0 != 0x80:
                found, key_end = value, position + 1
    return found, key_end
