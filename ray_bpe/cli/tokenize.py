"""This module defines the command `ray-bpe tokenize`."""

from typing import Any

import click

from ray_bpe.cli.options import Flag, config_of, flags, flags_of
from ray_bpe.settings.config import Config
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.settings.running import RunOptions
from ray_bpe.settings.specs import TokenizeOptions

_OUTPUT = "output", "overwrite", "output_storage_options", "input_storage_options"
_UNSTORED = "steps", "normalize", "special_token_ids"


def tokenize_flags(*without: str) -> list[Flag]:
    groups = TokenizeOptions, *_OUTPUT, ReadOptions, RunOptions, "split_size", *_UNSTORED
    return [
        click.argument("tokenizer", required=False, metavar="TOKENIZER"),
        click.argument("inputs", nargs=-1, metavar="INPUT..."),
        click.option(
            "--eos-token",
            metavar="TOKEN",
            help="The special token after each document.  [default: the tokenizer's EOS]",
        ),
        *flags_of(*groups, without=("tokenizer", *without)),
        click.option("--pattern", metavar="PRESET", help="For a TOKENIZER that stores none."),
        click.option("--regex", metavar="RE", help="A regular expression in place of a preset."),
        click.option(
            "--special",
            "special_tokens",
            metavar="TOKEN",
            multiple=True,
            help="A special token that TOKENIZER does not store. Repeat it, in the order of ids.",
        ),
    ]


def tokenize_config(given: dict[str, Any]) -> Config:
    # Ids of special tokens are valid only beside the file that they complete.
    completed = {"from_tokenizer": given["tokenizer"]} if given["special_token_ids"] else {}
    config = config_of(given | completed)
    if not config.tokenizer:
        raise click.UsageError("Missing argument 'TOKENIZER'.")
    config.require("output", "layout")
    return config


@click.command()
@flags(tokenize_flags())
def tokenize(**given: Any) -> None:
    """Encode files, folders and globs, and write the ids as shards for a training framework.

    The same command again makes only the shards that are missing or damaged.
    """
    config = tokenize_config(given)
    from ray_bpe.jobs.tokenize import run_tokenize

    run_tokenize(config.tokenizer or "", config)
