"""`ray-bpe diff`: how two tokenizers differ. The result's fields are those of the JSON."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from ray_bpe.corpus.totals import Batch
from ray_bpe.evaluation.inspecting import (
    LISTED,
    Spelled,
    flattened,
    properties_of,
    shown_value,
    some_of,
)
from ray_bpe.evaluation.quoting import quoted, table
from ray_bpe.formats.embedding_maps import same_tokens
from ray_bpe.jit import Int64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.logs import plural
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.packed import as_rows

_LONGEST_LINE = 1 << 20  # a longer one is taken in parts
_QUOTED_CHARACTERS, _QUOTED_TOKENS = 200, 16


class Moved(Spelled):
    id_in_b: int


class ChangedLine(msgspec.Struct):
    text: str  # its start
    tokens: tuple[int, int]  # their number, in A and in B
    parts: tuple[list[Spelled], list[Spelled]]  # some of them, from the first that differs


class Texts(msgspec.Struct):
    lines: int = 0
    changed_lines: int = 0  # whose tokens differ, and not only their ids
    tokens: tuple[int, int] = (0, 0)
    most_changed: list[ChangedLine] = []  # by the difference in tokens


class Differences(msgspec.Struct):
    identical: bool
    vocab_size: tuple[int, int]
    properties: dict[str, tuple[Any, Any]]  # those that differ
    same_id: int  # the number of tokens that both have, at one id
    moved: list[Moved]
    only_in_a: list[Spelled]
    only_in_b: list[Spelled]
    same_merges: bool  # whether the tokens that both have are made by the same merges, in one order
    texts: Texts | None = None

    @staticmethod
    def of(a: Model, b: Model) -> "Differences":
        in_b, (of_a, of_b) = same_tokens(b, a), (_properties(a, b), _properties(b, a))
        pairs = {key: (of_a.get(key), of_b.get(key)) for key in {**of_a, **of_b}}
        properties = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
        moved = [
            Moved(**asdict(Spelled.of(a, i)), id_in_b=j) for i, j in sorted(in_b.items()) if i != j
        ]
        only_in_a, only_in_b = (
            [
                Spelled.of(model, i)
                for i, token in enumerate(model.tokens)
                if token and i not in shared
            ]
            for model, shared in ((a, in_b), (b, {*in_b.values()}))
        )
        translation = _translation(a, b)
        merges_a, merges_b = translation[as_rows(a.merges)[:, :3]], as_rows(b.merges)[:, :3]
        merges_a, merges_b = (
            m[np.isin(m, translation[translation >= 0]).all(axis=1)] for m in (merges_a, merges_b)
        )
        same_merges, sizes = np.array_equal(merges_a, merges_b), (len(a.tokens), len(b.tokens))
        differ = properties or moved or only_in_a or only_in_b or sizes[0] != sizes[1]
        lists = moved, only_in_a, only_in_b
        return Differences(
            same_merges and not differ,
            sizes,
            properties,
            len(in_b) - len(moved),
            *lists,
            same_merges,
        )

    def __str__(self) -> str:
        tables = ["The tokenizers are the same."] if self.identical else list(self._tables())
        if texts := self.texts:
            tables.append(
                f"{texts.changed_lines:,} of {plural(texts.lines, 'line')} get other tokens. "
                f"All take {texts.tokens[0]:,} in A, and {texts.tokens[1]:,} in B."
            )
            for line in texts.most_changed:
                sides = zip("AB", line.tokens, line.parts, strict=True)
                rows = (
                    f"  {name} {n:>5,}  {' '.join(map(str, parts))}" for name, n, parts in sides
                )
                tables.append("\n".join([quoted(line.text.encode()), *rows]))
        return "\n\n".join(tables)

    def _tables(self) -> Iterator[str]:
        rows = [["vocab_size", *(f"{size:,}" for size in self.vocab_size)]]
        rows += ([key, *_shown_apart(*pair)] for key, pair in self.properties.items())
        yield table(["Property", "A", "B"], rows)
        moved = [f"{token} {token.id} → {token.id_in_b}" for token in self.moved[:LISTED]]
        rows = [["with the same id", f"{self.same_id:,}", ""]]
        rows.append(["with another id", f"{len(self.moved):,}", some_of(moved, len(self.moved))])
        for name, tokens in ("A", self.only_in_a), ("B", self.only_in_b):
            examples = some_of(list(map(str, tokens[:LISTED])), len(tokens))
            rows.append([f"only in {name}", f"{len(tokens):,}", examples])
        yield table(["Tokens", "Number", "The first"], rows, slice(1, 2))
        if not self.same_merges:
            yield "The tokens that both have are made by other merges, or in another order."


def _properties(model: Model, other: Model) -> dict[str, Any]:
    """A token that only one has shows in the vocabulary, so its kind is no further difference."""
    kinds = {
        t: "special" if t in model.specials else "added" for t in model.named.keys() & other.named
    }
    return flattened(properties_of(model) | {"kinds": dict(sorted(kinds.items()))})


def _shown_apart(first: Any, second: Any) -> list[str]:
    """Two long texts, such as chat templates, are shown from near their first difference."""
    if (
        isinstance(first, str)
        and isinstance(second, str)
        and (at := _shared_length(first, second)) > 40
    ):
        first, second = "…" + first[at - 20 :], "…" + second[at - 20 :]
    return [shown_value(first), shown_value(second)]


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(first, second, strict=False)) if x != y)
    return next(differing, min(len(first), len(second)))


def _translation(a: Model, b: Model) -> Int64s:
    """By id in A, the id in B, or -1."""
    in_b, ids = same_tokens(b, a), np.full(len(a.tokens), -1)
    ids[list(in_b)] = list(in_b.values())
    return ids


def compare_texts(a: Model, b: Model, batches: Iterable[Batch]) -> Texts:
    """Each line is encoded by itself, with its line end."""
    encoders, translation = (
        [Encoder(model, match_specials=False) for model in (a, b)],
        _translation(a, b),
    )
    texts, most = Texts(), dict[bytes, int]()
    for lines in _lines_of(batches):
        in_a, in_b = (encoder.encode_each(lines) for encoder in encoders)
        rows = in_a._replace(symbols=translation[in_a.symbols].astype(np.int32)), in_b
        is_changed = map(bytes.__ne__, *(words.as_strings().to_list() for words in rows))
        changed, gains = (
            np.flatnonzero(list(is_changed)),
            abs(np.diff(in_a.offsets) - np.diff(in_b.offsets)),
        )
        texts.lines += lines.size
        texts.changed_lines += len(changed)
        texts.tokens = texts.tokens[0] + len(in_a.symbols), texts.tokens[1] + len(in_b.symbols)
        most |= zip(
            lines.take(changed.astype(np.int32)).to_list(), gains[changed].tolist(), strict=True
        )
        most = dict(heapq.nlargest(LISTED, most.items(), key=lambda item: item[1]))
    for line in most:
        of_a, of_b = (encoder.encode(Strings.of([line])).tolist() for encoder in encoders)
        first = _shared_length(translation[of_a].tolist(), of_b)
        some_a, some_b = (
            [Spelled.of(m, i) for i in ids[first:][:_QUOTED_TOKENS]]
            for m, ids in ((a, of_a), (b, of_b))
        )
        text = line.decode()
        text = text[:_QUOTED_CHARACTERS] + "…" * (len(text) > _QUOTED_CHARACTERS)
        texts.most_changed.append(ChangedLine(text, (len(of_a), len(of_b)), (some_a, some_b)))
    return texts


def _lines_of(batches: Iterable[Batch]) -> Iterator[Strings]:
    held = b""  # the last line so far, which the next batch may continue
    for documents, continues, *_ in batches:
        data = np.concatenate((np.frombuffer(held, np.uint8), documents.joined()))
        starts = documents.offsets[int(continues) :] - documents.offsets[0] + len(held)
        edges = np.union1d(np.append(0, starts), np.flatnonzero(data == ord("\n")) + 1)
        edges = edges if len(data) - edges[-2] > _LONGEST_LINE else edges[:-1]
        held = data[edges[-1] :].tobytes()
        yield Strings(data, edges)
    yield Strings.of([held] * bool(held))
