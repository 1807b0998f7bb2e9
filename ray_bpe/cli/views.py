"""The commands that look into tokenizers: `inspect` and `diff`."""

from typing import Any

import click

from ray_bpe.cli.flags import flags, flags_of, input_flag, spec_of, storage_flag
from ray_bpe.cli.output import JSON, print_json
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.settings.specs import EvalSpec
from ray_bpe.settings.vocabulary import RecipeOptions

_FLAGS = [
    JSON,
    *flags_of(RecipeOptions),
    *flags_of(ReadOptions),
    storage_flag("--storage-option input_storage_options", "the tokenizers and inputs"),
]


@click.command()
@click.argument("tokenizer")
@click.argument("token", required=False)
@click.option("--id", type=int, metavar="ID", help="Name the token by its id.")
@flags(input_flag("A file, folder or glob in which to find the token's lines."), *_FLAGS)
def inspect(tokenizer: str, token: str | None, id: int | None, as_json: bool, **given: Any) -> None:
    """Summarise TOKENIZER, or show the merges that make one TOKEN, such as ' the'."""
    from ray_bpe.jobs.viewing import inspect

    result = inspect(spec_of(EvalSpec, given | {"tokenizers": [tokenizer]}), token, id)
    print_json(result) if as_json else click.echo(result)


@click.command()
@click.argument("tokenizers", nargs=2, metavar="A B")
@flags(input_flag("A file, folder or glob in which to find the lines that change most."), *_FLAGS)
def diff(as_json: bool, **given: Any) -> None:
    """Show how two tokenizers differ in recipe, roles, vocabulary and ids."""
    from ray_bpe.jobs.viewing import diff

    result = diff(spec_of(EvalSpec, given))
    print_json(result) if as_json else click.echo(result)
