"""The spec of each job: the groups of settings that it takes.

One config file serves all jobs. Each passes over the keys of the others, but for those in its
`cannot_obey`, which a user could expect to change its result.
"""

import re
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from ray_bpe.errors import ConfigError
from ray_bpe.settings.fields import SIZE, Group, Name, Positive, check_distinct, setting
from ray_bpe.settings.inputs import InputOptions, MixOptions, ReadOptions
from ray_bpe.settings.running import CheckpointOptions, OutputOptions, RunOptions, SavingOptions
from ray_bpe.settings.vocabulary import (
    LearnOptions,
    MethodOptions,
    Normalize,
    RecipeOptions,
    TokenOptions,
)

LayoutName = Literal["megatron", "datatrove", "parquet"]
IDS_COLUMN = "input_ids"
FEW_DOCUMENTS = 3  # by default, `eval` lists the tokens that occur in fewer


class TokenizeOptions(Group):
    """How token ids are laid out in files."""

    tokenizer: Name | None = setting(None, is_url=True)  # the command's first argument
    layout: LayoutName | None = setting(None, "The files to write.")
    shard_size: Positive | None = setting(
        None, "The most ids in a shard, in bytes.  [default: 256MB, less for a small corpus]", SIZE
    )
    id_bits: int | None = setting(None, "The width of an id.  [default: by layout]", "16|32")
    no_eos: bool = setting(False, "Put no token after a document.")
    match_specials: bool = setting(False, "Encode a special token's text as its id.")
    no_mix: bool = setting(False, "Write each document once, whatever its source's weight.")
    keep: tuple[Name, ...] = setting((), "A field to carry into Parquet, beside the ids.", "FIELD")

    def check(self) -> None:
        if self.id_bits not in (None, 16, 32):
            raise ValueError(f"id_bits is {self.id_bits}: use 16 or 32")
        check_distinct("the kept field", self.keep)
        if self.keep and self.layout not in (None, "parquet"):
            raise ValueError(f"the {self.layout} layout holds only ids: drop keep, or use parquet")
        if IDS_COLUMN in self.keep:
            raise ValueError(f"the new ids take the column {IDS_COLUMN!r}: do not keep that field")


class GivenRecipe(Group):
    steps: tuple[Name, ...] = ()
    normalize: Normalize | None = None


class ReportOptions(Group):
    """What `eval` reports."""

    tokenizers: tuple[Name, ...] = setting((), is_url=True)  # the command's arguments
    recipes: tuple[GivenRecipe, ...] = ()  # for those that store none, if they differ
    parallel: bool = setting(False, "The sources are translations: compare their tokens.")
    rare_documents: Annotated[int, Meta(ge=0)] = setting(
        FEW_DOCUMENTS, "List the tokens that occur in fewer documents.", "N", "--min-documents"
    )
    html: Name | None = setting(None, "Also write a self-contained page.", "URL", is_url=True)
    samples: bool = setting(False, "Quote the start of each source in that page.")


class PruneOptions(Group):
    min_documents: Positive | None = setting(None, "Remove tokens that fewer documents hold.", "N")


class Spec(RunOptions, OutputOptions, RecipeOptions, ReadOptions, InputOptions):
    """What every job takes."""

    command: ClassVar[str]
    required: ClassVar[tuple[str, ...]] = ()
    required_of_commands: ClassVar[tuple[str, ...]] = ()  # a function has other ways
    cannot_obey: ClassVar[tuple[str, ...]] = ()

    def check(self) -> None:
        if re.search(r"\\[nrt]", self.separator or ""):
            raise ValueError(
                f"the separator {self.separator} has a plain backslash: for a line end, write "
                """$'\\n' in a shell, or "\\n" in YAML"""
            )

    def require(self, *keys: str) -> None:
        for key in keys:
            if not (getattr(self, key) or (key == "vocab_size" and getattr(self, "add", None))):
                flag = "TOKENIZER" if "tokenizer" in key else "--" + key.replace("_", "-")
                raise ConfigError(f"{key} is not set: pass {flag}, or set it in the config file")


class CountSpec(SavingOptions, TokenOptions, Spec):
    """Counts are stored unweighted, for every source."""

    command = "count"
    required: ClassVar[tuple[str, ...]] = ("output",)

    def check(self) -> None:
        if self.special_token_ids and not (self.from_tokenizer or self.like):
            raise ValueError("special_token_ids is for the file of --from or --like: use --special")


class TrainSpec(CheckpointOptions, MethodOptions, LearnOptions, MixOptions, CountSpec):
    command, required, required_of_commands = "train", ("vocab_size",), ("output",)
    counts: tuple[Name, ...] = setting((), "Stored counts, or a table of them.", "URL", is_url=True)

    def check(self) -> None:
        for key in ("add", "first_new_id"):
            if getattr(self, key) and not self.from_tokenizer:
                raise ValueError(f"{key} is for an extension: name the old tokenizer with --from")
        self.check_languages(self.sources)
        if self.parity and self.from_tokenizer:
            raise ValueError("parity cannot be used with --from: train anew, perhaps with --like")
        if self.parity and self.tie_break != "largest_content":
            raise ValueError("parity breaks ties by largest_content: drop tie_break")
        has_fractions = any(s.share or (s.weight or 0) % 1 for s in self.sources)
        if self.min_frequency > 1 and (has_fractions or self.temperature):
            raise ValueError(
                "min_frequency applies to multiplied counts, and with shares or fractional weights "
                "the multipliers have no natural scale: use whole weights"
            )


class TokenizeSpec(TokenizeOptions, MixOptions, Spec):
    command = "tokenize"
    required, cannot_obey = ("tokenizer", "output", "layout"), ("add_bos",)
    eos_token: Name | None = setting(
        None, "The token after each document.  [default: the tokenizer's]", "TOKEN"
    )
    # Training's, which the tokenizer must have.
    added_tokens: tuple[Name, ...] = ()
    bos_token: Name | None = None

    def check(self) -> None:
        is_mixed = any(source.share or source.weight not in (None, 1) for source in self.sources)
        if (is_mixed or self.temperature not in (None, 1)) and not self.no_mix:
            raise ValueError(
                "tokenize cannot follow weights, shares or a temperature: pass --no-mix to write "
                "each document of every source once"
            )


class EvalSpec(ReportOptions, Spec):
    """It writes no folder, so of the output's settings only the storage options matter."""

    command, required_of_commands = "eval", ("tokenizers",)


class PruneSpec(PruneOptions, CheckpointOptions, MixOptions, Spec):
    command = "prune"
    required, cannot_obey = ("tokenizer", "output"), ("counts",)
    tokenizer: Name | None = setting(None, is_url=True)  # the command's first argument
    vocab_size: tuple[int, ...] = setting((), "Prune down to this size.", "N", repeats=False)
    pad_to_multiple: Positive | None = None  # training's, which the result must keep

    def check(self) -> None:
        if len(self.vocab_size) > 1:
            raise ValueError("prune writes one tokenizer: give --vocab-size one size")
        if not (self.vocab_size or self.min_documents):
            raise ValueError("say how far to prune: pass --vocab-size, --min-documents or both")
        step = self.pad_to_multiple or 1
        if step > 1 and (self.min_documents or self.vocab_size[0] % step):
            raise ValueError(
                f"prune adds no spare tokens, and pad_to_multiple is {step}: give only a "
                "--vocab-size that is a multiple of it, or remove that key"
            )


SPECS: dict[str, type[Spec]] = {
    kind.command: kind for kind in (TrainSpec, CountSpec, TokenizeSpec, EvalSpec, PruneSpec)
}
