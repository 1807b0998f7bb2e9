"""This module defines the commands `train`, `count` and `status`."""

from typing import Any

import click

from ray_bpe.cli.options import config_of, flags, flags_of, storage_flag
from ray_bpe.logs import one_line
from ray_bpe.settings.config import GROUPS
from ray_bpe.settings.vocabulary import LearnOptions, MethodOptions

_AFTER_COUNTING = (
    *LearnOptions.__struct_fields__,
    *MethodOptions.__struct_fields__,
    "counts",
    "temperature",
    "checkpoint",
    "no_checkpoint",
)


@click.command()
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@flags(flags_of(*GROUPS))
def train(**given: Any) -> None:
    """Train a tokenizer on files, folders and globs at any fsspec URL.

    The same command again resumes, or says that the output is up to date.
    """
    config = config_of(given)
    config.require("vocab_size", "output")
    from ray_bpe.jobs.train import run_training

    run_training(config)


@click.command()
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@flags(flags_of(*GROUPS, without=_AFTER_COUNTING))
def count(**given: Any) -> None:
    """Count pretokens once, for `train --counts`."""
    config = config_of(given)
    from ray_bpe.jobs.count import run_count

    run_count(config)


@click.command()
@click.argument("url")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@storage_flag("--storage-option storage_options", "URL")
def status(url: str, as_json: bool, storage_options: dict[str, Any]) -> None:
    """Show the phase and progress of the run whose output or checkpoint is at URL."""
    import msgspec

    from ray_bpe.jobs.status import read_status

    found = read_status(url, storage_options)
    if as_json:
        click.echo(msgspec.json.encode(found))
        return
    line = found.phase
    if found.total:
        line += f": {found.amounts()} ({found.done / found.total:.0%})"
    if found.message:
        line += f": {one_line(found.message)}"
    notes = {"as of": found.updated, "run": found.run, "job": found.job}
    known = ", ".join(one_line(f"{name} {value}") for name, value in notes.items() if value)
    click.echo(f"{line} ({known})" if known else line)
