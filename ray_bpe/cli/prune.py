"""This module defines the command `ray-bpe prune`."""

from typing import Any

import click

from ray_bpe.cli.options import (
    Flag,
    config_of,
    flags,
    flags_of,
    input_flag,
    storage_flag,
    unstored_flags,
)
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.settings.running import RunOptions
from ray_bpe.settings.vocabulary import parse_special_ids

_OWN: list[Flag] = [
    input_flag("A file, folder or glob to count the tokens on."),
    click.option("--output", "-o", metavar="URL", help="The folder to write."),
    click.option("--vocab-size", metavar="N", help="Remove the rarest tokens, down to this size."),
    click.option(
        "--min-documents",
        metavar="N",
        type=click.IntRange(min=1),
        help="Remove the tokens that occur in fewer documents.",
    ),
    click.option("--overwrite", is_flag=True, help="Replace a tokenizer in the output."),
    storage_flag("--output-storage-option output_storage_options", "the output"),
]


@click.command()
@click.argument("tokenizer")
@flags(
    _OWN,
    unstored_flags(only_presets=True),
    flags_of(ReadOptions, "input_storage_options", RunOptions, "split_size"),
)
def prune(tokenizer: str, min_documents: int | None, **given: Any) -> None:
    """Remove the tokens of TOKENIZER that a corpus needs least.

    Bytes, special tokens and added tokens stay. The ids close up, and id_map.json links them to
    the old ones.
    """
    special_ids = parse_special_ids(given.pop("special_token_ids"))
    given["special_tokens"] = given.pop("special")
    config = config_of(given)
    from ray_bpe.jobs.prune import run_pruning

    run_pruning(tokenizer, config, min_documents or 0, special_ids)
