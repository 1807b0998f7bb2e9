"""The files of each layout, made from a shard's bare ids. All are little-endian."""

import shutil
import struct
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np

from ray_bpe.errors import ConfigError, InputError
from ray_bpe.runtime.memory import Allowance
from ray_bpe.settings.tokenizing import LayoutName
from ray_bpe.token_shards import parquet
from ray_bpe.token_shards.content import Content

MOST_INDEXED_TOKENS = 2**31 - 1  # in a document of Megatron or Parquet, or a shard of nanoGPT
_MEGATRON_TYPE_CODES = {"uint16": 8, "int32": 4}
_NANOGPT_VERSIONS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # after a magic number
_BYTES_A_HELD_TOKEN = 32  # of memory, while pyarrow writes it or while it is sorted

Write = Callable[[Content, IO[bytes]], object]


class Layout(NamedTuple):
    files: dict[str, Write | None]  # by suffix; None stands for the file of bare ids
    most_narrow_tokens: int  # a larger vocabulary has wide ids, unless the user chooses
    wide_type: str

    def id_type(self, vocab_size: int, bits: int | None) -> np.dtype[Any]:
        if bits == 16 and vocab_size > 1 << 16:
            raise ConfigError(
                f"the tokenizer has the id {vocab_size - 1}, and 16 bits hold only ids up to "
                "65535: leave out --id-bits"
            )
        is_narrow = bits == 16 if bits else vocab_size <= self.most_narrow_tokens
        return np.dtype("uint16" if is_narrow else self.wide_type)


class Packing(NamedTuple):
    """What makes the files of some ids."""

    layout: LayoutName
    id_type: str
    most_tokens: int  # in a shard
    tokenizer: str  # its name, if the layout stores that
    has_masks: bool = False
    has_provenance: bool = False
    row_tokens: int | None = None
    padding_id: int = 0  # for the last packed row

    @property
    def cuts_documents(self) -> bool:
        return self.layout == "nanogpt" or bool(self.row_tokens)

    @property
    def least_fraction(self) -> float:
        """Of a full shard. Megatron applies `--split` to each, and may hang on a small one."""
        return 1 / 4 if self.layout == "megatron" else 0

    def files(self) -> dict[str, Write | None]:
        files = dict(LAYOUTS[self.layout].files)
        if self.has_masks and self.layout == "datatrove":
            files[".ds.loss"] = _write_datatrove_masks
        if self.has_provenance and self.layout != "parquet":
            files[".provenance.parquet"] = parquet.write_provenance
        return dict(sorted(files.items()))

    def check_length(
        self, tokens: int, allowance: Allowance, origin: object, is_held: bool = False
    ) -> None:
        """Refuse a document that has reached so many tokens, if the layout or memory is too small.

        pyarrow writes a row whole, and a document `is_held` whole on its way to an even shard.
        """
        most, remedy = MOST_INDEXED_TOKENS, "or use --layout datatrove"
        if is_held or self.layout == "parquet":
            most = allowance.share(_BYTES_A_HELD_TOKEN, parquet.ROW_GROUP_TOKENS, most)
        elif self.layout == "datatrove":
            return
        if most < MOST_INDEXED_TOKENS:
            remedy = ("" if is_held else "use another --layout, ") + "or raise --worker-memory"
        if tokens > most:
            raise InputError(
                f"{origin} has a document of too many tokens, where this "
                f"{'run' if is_held else 'layout'} holds at most {most:,}: divide it with "
                f"--separator, {remedy}"
            )


def _write_megatron_index(content: Content, file: IO[bytes]) -> None:
    """Each document is one sequence."""
    index, code = content.listed, _MEGATRON_TYPE_CODES[content.id_type.name]
    file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, index.documents, index.documents + 1))
    for offsets, _ in index:
        file.write(np.diff(offsets).astype("<i4").data)
    for offsets, _ in index:
        file.write((offsets[:-1] * content.id_type.itemsize).astype("<i8").data)
    for first in range(0, index.documents + 1, step := 1 << 20):
        file.write(np.arange(first, min(first + step, index.documents + 1), dtype="<i8").data)


def _write_datatrove_index(content: Content, file: IO[bytes]) -> None:
    for offsets, _ in content.listed:
        file.write(offsets[1:].astype("<u8").data)


def _write_datatrove_metadata(content: Content, file: IO[bytes]) -> None:
    tokens = content.listed.tokens
    lines = f"{content.tokenizer}|{content.id_type.itemsize}", str(tokens), for_people(tokens)
    file.write("\n".join(lines).encode())


def _write_datatrove_masks(content: Content, file: IO[bytes]) -> None:
    assert content.masks
    content.masks.seek(0)
    shutil.copyfileobj(content.masks, file)


def _write_nanogpt(content: Content, file: IO[bytes]) -> None:
    version = _NANOGPT_VERSIONS[content.id_type.name]
    file.write(struct.pack("<3i1012x", *version, content.listed.tokens))
    content.ids.seek(0)
    shutil.copyfileobj(content.ids, file, 1 << 20)


def for_people(tokens: int) -> str:
    """Give three digits and a metric prefix, as datatrove does: 1,234,567 is "1.23 MT"."""
    thousands = (len(str(tokens)) - 1) // 3
    mantissa, exponent = f"{tokens / 1000**thousands:.2e}".split("e")
    more, place = divmod(int(exponent), 3)
    prefix = " kMGTPE"[thousands + more].strip()
    return f"{float(mantissa) * 10**place:.{2 - place}f} {prefix}T"


LAYOUTS: dict[LayoutName, Layout] = {
    "megatron": Layout({".bin": None, ".idx": _write_megatron_index}, 65_499, "int32"),
    "datatrove": Layout(
        {
            ".ds": None,
            ".ds.index": _write_datatrove_index,
            ".ds.metadata": _write_datatrove_metadata,
        },
        1 << 16,
        "uint32",
    ),
    "nanogpt": Layout({".bin": _write_nanogpt}, 1 << 16, "uint32"),
    # Parquet stores narrow integers as 32 bits anyway, and many readers know no uint16.
    "parquet": Layout({".parquet": parquet.write_shard}, 0, "int32"),
}
