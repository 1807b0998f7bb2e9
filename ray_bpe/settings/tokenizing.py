"""The settings that say what token shards hold, and in which order and files."""

import datetime
from typing import Annotated, Literal

from msgspec import Meta

from ray_bpe.settings.fields import SIZE, Group, Name, Positive, check_distinct, setting

LayoutName = Literal["megatron", "datatrove", "nanogpt", "parquet"]
IDS_COLUMN, MASKS_COLUMN, LENGTHS_COLUMN = "input_ids", "assistant_masks", "seq_lengths"
FILE_COLUMN, ROW_COLUMN = "source_file", "source_row"


class TokenizeOptions(Group):
    """How token ids are laid out in files."""

    tokenizer: Name | None = setting(None, is_url=True)  # the command's first argument
    layout: LayoutName | None = setting(None, "The files to write.")
    shard_size: Positive | None = setting(
        None, "The most ids in a shard, in bytes.  [default: 256MB, less for a small corpus]", SIZE
    )
    shuffle: bool = setting(False, "Order all documents at random, by --seed.")
    validation: Annotated[float, Meta(gt=0, lt=1)] | None = setting(
        None, "Hold out this part of the documents.", "FRACTION"
    )
    total_tokens: Positive | None = setting(
        None, "Sample or repeat each source, to its share of N tokens, such as 10B.", "N"
    )
    no_mix: bool = setting(False, "Write each document once, whatever its source's weight.")
    even_shards: bool = setting(False, "Make shards of one size, even without a shuffle.")
    pack: Annotated[int, Meta(ge=1, le=1 << 22)] | None = setting(
        None, "Write Parquet rows of so many tokens.", "LENGTH"
    )
    chat_field: Name | None = setting(
        None, "The field with a conversation, for the chat template.", "NAME"
    )
    chat_date: Name | None = setting(None, "The day, for a template that reads it.", "YYYY-MM-DD")
    id_bits: int | None = setting(None, "The width of an id.  [default: by layout]", "16|32")
    no_eos: bool = setting(False, "Put no token after a document.")
    match_specials: bool = setting(False, "Encode a special token's text as its id.")
    keep: tuple[Name, ...] = setting((), "A field to carry into Parquet, beside the ids.", "FIELD")
    provenance: bool = setting(False, "Record each document's file and row.")
    tokenizer_name: Name | None = setting(
        None, "For .ds.metadata: what AutoTokenizer loads.  [default: its folder]", "NAME"
    )

    def check(self) -> None:
        if self.id_bits not in (None, 16, 32):
            raise ValueError(f"id_bits is {self.id_bits}: use 16 or 32")
        try:
            datetime.date.fromisoformat(self.chat_date or "2000-01-01")
        except ValueError:
            raise ValueError(f"chat_date is {self.chat_date!r}: write it as YYYY-MM-DD") from None
        check_distinct("the kept field", self.keep)
        if self.keep and self.layout not in (None, "parquet"):
            raise ValueError(f"the {self.layout} layout holds only ids: drop keep, or use parquet")
        if self.pack and self.layout not in (None, "parquet"):
            raise ValueError(f"the {self.layout} layout has no rows: drop pack, or use parquet")
        if self.chat_field and self.layout in ("megatron", "nanogpt"):
            raise ValueError(
                f"the {self.layout} layout has no loss mask for chats: use parquet or datatrove"
            )
        if self.tokenizer_name and self.layout not in (None, "datatrove"):
            raise ValueError(f"the {self.layout} layout names no tokenizer: drop tokenizer_name")
        if taken := {*self.keep} & self._columns():
            raise ValueError(f"the shards have a column {min(taken)!r}: do not keep that field")

    def _columns(self) -> set[str]:
        optional = {MASKS_COLUMN: self.chat_field, LENGTHS_COLUMN: self.pack}
        provenance = (FILE_COLUMN, ROW_COLUMN) if self.provenance else ()
        return {IDS_COLUMN, *provenance, *(name for name, is_used in optional.items() if is_used)}
