"""This module describes the usual JSON record of a source as a tree, which a kernel can follow.

With the text field `turns[].say` and a filter on `meta.lang`, the tree is:

    an object ─┬─ "turns", a list ── each element, an object ── "say", text
               └─ "meta", an object ── "lang", tested

The tree admits only records whose meaning is beyond doubt: each key on the way to text is there,
no wanted key is there twice, and no key spells a nested path. `records.py` judges all others.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ray_bpe.kernels.jit import Bytes, MutInt64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.options.filters import EACH

# The kinds of value, as bits. A scalar is a number, true or false.
STRING, NULL, SCALAR, OBJECT, LIST = (1 << bit for bit in range(5))
_ANY_KIND = STRING | NULL | SCALAR | OBJECT | LIST
UNWANTED, ROOT = 0, 1  # two nodes. The first stands for every value that no path leads to.
_MOST_NODES = 63  # so that a set of them is an int64
_KEY = r"[^.\[\]\ud800-\udfff]+"
_PLAIN_PATH = re.compile(rf"{_KEY}(\[\]|\.{_KEY})*")
_STEP = re.compile(rf"\[\]|\.?{_KEY}")


class Shape(NamedTuple):
    """Its arrays are indexed by node. In a set of nodes, bit i stands for node i."""

    keys: Bytes  # end to end
    key_offsets: MutInt64s
    kinds: MutInt64s  # those that its value may have
    children: MutInt64s  # a set
    on_way_to_text: int  # the set of keys that must be there if their parent is
    texts: int  # the set of the text fields
    fields: int  # the set of the text fields and the tested fields


class Paths:
    """It builds the `shape` for some fields, and knows the node of each."""

    def __init__(self, text_fields: Sequence[str], tested_fields: Sequence[str]) -> None:
        self._keys, self._kinds, self._children = [b"", b""], [_ANY_KIND, OBJECT], [0, 0]
        self._nodes: dict[tuple[int, bytes], int] = {}  # by parent and key
        self._required = 0
        self.node_of = {field: self._add(field, is_text=True) for field in text_fields}
        texts = sum({1 << node for node in self.node_of.values()})
        self.node_of |= {field: self._add(field, is_text=False) for field in tested_fields}
        self.shape = NO_RECORD
        if len(self._keys) <= _MOST_NODES and all(map(_PLAIN_PATH.fullmatch, self.node_of)):
            fields = sum(1 << node for node in self.node_of.values())
            tree = *Strings.of(self._keys), np.array(self._kinds), np.array(self._children)
            self.shape = Shape(*tree, self._required, texts, fields)

    def _add(self, field: str, is_text: bool) -> int:
        steps, node = _STEP.findall(field), ROOT
        for depth, step in enumerate(steps):
            self._kinds[node] &= LIST if step == EACH else OBJECT
            if step != EACH:
                for end in range(depth + 2, len(steps) + 1):
                    self._kinds[self._child(node, "".join(steps[depth:end]))] = 0
            node = self._child(node, step)
            self._required |= (is_text and step != EACH) << node
        self._kinds[node] &= STRING | NULL if is_text else STRING | NULL | SCALAR
        return node

    def _child(self, parent: int, step: str) -> int:
        key = step.removeprefix(".").encode()
        node = self._nodes.setdefault((parent, key), len(self._keys))
        if node == len(self._keys):
            self._keys.append(key)
            self._kinds.append(_ANY_KIND)
            self._children.append(0)
            self._children[parent] |= 1 << node
        return node


NO_RECORD = Shape(*Strings.of([b"", b""]), np.zeros(2, np.int64), np.zeros(2, np.int64), 0, 0, 0)
