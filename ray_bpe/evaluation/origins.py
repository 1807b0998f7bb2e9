"""`ray-bpe inspect TOKENIZER TOKEN`: the merges and the lines that one token comes from."""

from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
from msgspec.structs import asdict

from ray_bpe.corpus.totals import Batch
from ray_bpe.errors import ConfigError
from ray_bpe.evaluation.inspecting import LISTED, Spelled, some_of
from ray_bpe.evaluation.pruning import MergeTree
from ray_bpe.evaluation.quoting import quoted, readings, table, unescaped
from ray_bpe.evaluation.worker import Meter
from ray_bpe.jit import Int64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.logs import plural
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.packed import as_rows, packed
from ray_bpe.tokenizer.piece_decoder import with_bytes

_CONTEXT_BYTES = 100  # on each side of a token
_COUNTED_LINES = 100_000  # distinct ones
_CUT = "…".encode()


class Node(Spelled):
    parts: list[int]  # the two ids that it is merged from, or none
    rank: int | None  # of that merge
    count: int | None  # of the pair in training, if the file keeps it


class Line(msgspec.Struct):
    text: str
    uses: int


class Origin(msgspec.Struct):
    id: int
    tree: list[Node]  # each token once, and this one first
    uses: int | None = None  # in the inputs, alone or within a longer token
    lines: list[Line] | None = None  # the commonest

    @staticmethod
    def of(tree: MergeTree, id: int) -> "Origin":
        merges, nodes, waiting = as_rows(tree.model.merges), dict[int, Node](), [id]
        order = np.argsort(merges[:, 2], kind="stable")
        results = merges[order, 2]
        while waiting:
            if (i := waiting.pop()) in nodes:
                continue
            parts = [part for part in tree.operands[i].tolist() if part >= 0]
            makers = order[slice(*results.searchsorted([i, i + 1]))].tolist()
            rank = next((rank for rank in makers if merges[rank, :2].tolist() == parts), None)
            count = None if rank is None else merges.item(rank, 3) or None
            nodes[i] = Node(
                **asdict(Spelled.of(tree.model, i)), parts=parts, rank=rank, count=count
            )
            waiting += reversed(parts)
        return Origin(id, list(nodes.values()))

    def find_lines(self, tree: MergeTree, meter: Meter, batches: Iterable[Batch]) -> None:
        tokens, is_built_on = packed(with_bytes(tree.model)), tree.is_built_on(self.id)
        self.uses, counts = 0, Counter[bytes]()
        for batch in batches:
            ids, documents, _ = meter.with_line_ends(batch, meter.encoded(batch))
            positions = np.flatnonzero(is_built_on[ids])
            self.uses += len(positions)
            for line, uses in _lines_at(positions, tokens.take(ids), documents):
                if len(counts) < _COUNTED_LINES or line in counts:
                    counts[line] += uses
        self.lines = [
            Line(text.decode(errors="ignore"), n) for text, n in counts.most_common(LISTED)
        ]

    def __str__(self) -> str:
        nodes, rows, waiting = {node.id: node for node in self.tree}, [], [(self.id, "", "")]
        expanded = set()  # a token of one long run would otherwise have a row for each byte
        while waiting:
            i, branch, below = waiting.pop()
            node = nodes[i]
            figures = ("" if n is None else f"{n:,}" for n in (node.rank, node.count))
            rows.append([f"{branch}{node}", str(i), *figures])
            if node.parts and i not in expanded:
                expanded.add(i)
                left, right = node.parts
                waiting += (
                    (right, f"{below}└─ ", f"{below}   "),
                    (left, f"{below}├─ ", f"{below}│  "),
                )
        tables = [table(["Token", "Id", "Merge", "Count"], rows, slice(1, None))]
        if self.uses is not None:
            tables.append(
                f"The inputs use it {plural(self.uses, 'time')}, alone or in a longer token."
            )
        if self.lines:
            rows = [[f"{line.uses:,}", quoted(line.text.encode())] for line in self.lines]
            tables.append(table(["Uses", "Line"], rows, slice(1)))
        return "\n\n".join(tables)


def _lines_at(positions: Int64s, tokens: Strings, documents: Int64s) -> Iterator[tuple[bytes, int]]:
    """Yield each line in which such tokens begin, cut around the first, with their number."""
    data, edges = tokens
    bounds = np.union1d(np.flatnonzero(data == ord("\n")) + 1, edges[documents])
    lines = bounds.searchsorted(edges[positions], "right") - 1
    lines, firsts, uses = np.unique(lines, return_index=True, return_counts=True)
    starts, ends = edges[positions[firsts]], edges[positions[firsts] + 1]
    spans = bounds[lines], starts - _CONTEXT_BYTES, ends + _CONTEXT_BYTES
    text, columns = data.tobytes(), (*spans, bounds[bounds.searchsorted(ends)], uses)
    for first, start, end, last, count in zip(*(each.tolist() for each in columns), strict=True):
        head, start = (_CUT, start) if first < start else (b"", first)
        if last > end + len(b"\r\n"):
            yield head + text[start:end] + _CUT, count
        else:
            yield head + text[start:last].rstrip(b"\r\n"), count


def id_of(model: Model, text: str) -> int:
    """The text is a token as it is, or as these views spell it."""
    ids = model.ordinary_tokens() | {model.tokens[i]: i for i in model.ids_apart()}
    ids |= {name.encode(): i for name, i in model.named.items()}
    literal = text.encode(errors="surrogateescape")
    for token in (literal, *readings(text, model), unescaped(text)):
        if token in ids:
            return ids[token]
    parts = Encoder(model, warns=False).encode(
        Strings.of([literal.decode(errors="ignore").encode()])
    )
    named = [f"{quoted(model.tokens[i])} {i}" for i in parts.tolist()]
    raise ConfigError(
        f"{quoted(literal)} is no token, and encodes to {some_of(named, len(named))}: name "
        "a token with any space before it, or give its --id"
    )
