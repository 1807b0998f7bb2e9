"""This module defines the settings of `ray-bpe tokenize`."""

from typing import Annotated, Literal

import msgspec

from ray_bpe.settings.fields import SIZE, About, Name, Positive, check_distinct

LayoutName = Literal["megatron", "datatrove", "parquet"]
IDS_COLUMN = "input_ids"


class TokenizeOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How token ids are laid out in files."""

    tokenizer: Annotated[Name | None, About(is_url=True)] = None  # for the command's argument
    layout: Annotated[LayoutName | None, About("The files to write.")] = None
    shard_size: Annotated[
        Positive | None,
        About(
            "The most ids in a shard, in bytes.  [default: 256MB, less for a small corpus]", SIZE
        ),
    ] = None
    id_bits: Annotated[
        int | None, About("The width of an id.  [default: as the layout has it]", "16|32")
    ] = None
    no_eos: Annotated[bool, About("Put no token after a document.")] = False
    match_specials: Annotated[
        bool, About("Encode a special token's spelling in a record as that token.")
    ] = False
    keep: Annotated[
        tuple[Name, ...], About("A field to carry into Parquet, beside the ids.", "FIELD")
    ] = ()

    def __post_init__(self) -> None:
        if self.id_bits not in (None, 16, 32):
            raise ValueError(f"id_bits is {self.id_bits}: use 16 or 32")
        check_distinct("the kept field", self.keep)
        if self.keep and self.layout not in (None, "parquet"):
            raise ValueError(f"the {self.layout} layout holds only ids: drop keep, or use parquet")
        if IDS_COLUMN in self.keep:
            raise ValueError(f"the new ids take the column {IDS_COLUMN!r}: do not keep that field")
