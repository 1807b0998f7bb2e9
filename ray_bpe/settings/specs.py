"""The spec of each job: the groups of settings that it takes.

One config file serves all jobs. Each passes over the keys of the others, but for those in its
`cannot_obey`, which a user could expect to change its result.
"""

import re
from typing import Annotated, ClassVar

from msgspec import Meta

from ray_bpe.errors import ConfigError
from ray_bpe.settings.fields import Group, Name, Positive, setting
from ray_bpe.settings.inputs import InputOptions, MixOptions, ReadOptions
from ray_bpe.settings.running import CheckpointOptions, OutputOptions, RunOptions, SavingOptions
from ray_bpe.settings.tokenizing import TokenizeOptions
from ray_bpe.settings.vocabulary import (
    LearnOptions,
    MethodOptions,
    Normalize,
    RecipeOptions,
    TokenOptions,
)

FEW_DOCUMENTS = 3  # by default, `eval` lists the tokens that occur in fewer
FEW_LINES = 3  # likewise
_Lines = Annotated[int, Meta(ge=1, le=100)]  # each token keeps a hash of so many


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
    min_lines: _Lines | None = setting(
        None, f"List the tokens that fewer distinct lines hold.  [default: {FEW_LINES}]", "N"
    )
    html: Name | None = setting(None, "Also write a self-contained page.", "URL", is_url=True)
    samples: bool = setting(False, "Quote the start of each source in that page.")


class PruneOptions(Group):
    min_documents: Positive | None = setting(None, "Remove tokens that fewer documents hold.", "N")
    min_lines: _Lines | None = setting(None, "Remove tokens that fewer distinct lines hold.", "N")
    keep_tokens: Name | None = setting(
        None, "Keep the tokens in this file, one to a line.", "FILE", is_url=True
    )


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
    command, required = "tokenize", ("tokenizer", "output", "layout")
    seed: int = setting(0, "For the shuffle, the validation set and samples.", "N")
    eos_token: Name | None = setting(
        None, "The token after each document.  [default: the tokenizer's]", "TOKEN"
    )
    add_bos: bool = setting(False, "Begin each document with the BOS token.")
    bos_token: Name | None = setting(None, "For --add-bos.  [default: the tokenizer's]", "TOKEN")
    chat_template: Name | None = setting(
        None, "A Jinja file, for --chat-field.  [default: the tokenizer's]", "FILE", is_url=True
    )
    added_tokens: tuple[Name, ...] = ()  # training's, which the tokenizer must have

    @property
    def is_mixed(self) -> bool:
        """Whether the sources are to count otherwise than by their sizes."""
        is_weighted = any(s.share or s.weight not in (None, 0, 1) for s in self.sources)
        return (is_weighted or self.temperature not in (None, 1)) and not self.no_mix

    def check(self) -> None:
        if self.is_mixed and not self.total_tokens and self.layout not in (None, "megatron"):
            raise ValueError(
                f"the {self.layout} layout has no blend file, so the weights, shares or "
                "temperature would be lost: pass --total-tokens to write that mix, or --no-mix to "
                "write each document of every source once"
            )


class EvalSpec(ReportOptions, Spec):
    """It writes no folder, so of the output's settings only the storage options matter."""

    command, required_of_commands = "eval", ("tokenizers",)


class PruneSpec(PruneOptions, CheckpointOptions, MixOptions, Spec):
    command = "prune"
    required, cannot_obey = ("tokenizer", "output"), ("counts",)
    tokenizer: Name | None = setting(None, is_url=True)  # the command's first argument
    vocab_size: tuple[int, ...] = setting((), "Prune down to this size.", "N", repeats=False)
    pad_to_multiple: int | None = setting(None, "Fill up with spare special tokens.", "N")

    def check(self) -> None:
        if len(self.vocab_size) > 1:
            raise ValueError("prune writes one tokenizer: give --vocab-size one size")
        if not (self.vocab_size or self.min_documents or self.min_lines):
            raise ValueError(
                "say how far to prune: pass --vocab-size, --min-documents or --min-lines"
            )


SPECS: dict[str, type[Spec]] = {
    kind.command: kind for kind in (TrainSpec, CountSpec, TokenizeSpec, EvalSpec, PruneSpec)
}
