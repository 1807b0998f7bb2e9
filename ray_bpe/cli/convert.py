"""This module defines `ray-bpe convert`."""

from typing import Any

import click

from ray_bpe.cli.options import flags, unstored_flags, unstored_of
from ray_bpe.formats.table import FORMATS, WRITABLE


@click.command()
@click.argument("source")
@click.argument("dest")
@click.option("--format", type=click.Choice(WRITABLE), required=True, help="The format to write.")
@click.option(
    "--source-format",
    type=click.Choice(list(FORMATS)),
    help="The format to read; by default, by name.",
)
@flags(unstored_flags(only_presets=True))
@click.option("--overwrite", is_flag=True, help="Replace files that exist.")
def convert(source: str, dest: str, **options: Any) -> None:
    """Write the tokenizer at SOURCE to DEST in another format.

    SOURCE is a folder or a file, at any URL. DEST is a folder, or for a format of one file, a name
    that ends in .json, .tiktoken or .gob.
    """
    from ray_bpe.jobs import convert as conversion
    from ray_bpe.storage.location import Location

    unstored = unstored_of(options)
    files = conversion.convert(Location.of(source), Location.of(dest), **unstored, **options)
    for file in files:
        click.echo(f"Wrote {file}", err=True)
