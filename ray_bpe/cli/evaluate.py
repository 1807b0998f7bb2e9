"""This module defines the command `ray-bpe eval`."""

import json
from itertools import cycle, islice
from typing import Any, get_args

import click

from ray_bpe.cli.options import Flag, config_of, flags, flags_of, input_flag, storage_flag
from ray_bpe.errors import ConfigError
from ray_bpe.evaluation import FEW_DOCUMENTS
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.config import Config
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.settings.running import RunOptions
from ray_bpe.settings.vocabulary import Normalize

_OWN: list[Flag] = [
    input_flag("A file, folder or glob, reported as one source."),
    click.option("--json", "as_json", is_flag=True, help="Print JSON."),
    click.option("--html", metavar="URL", help="Also write a self-contained page."),
    click.option(
        "--parallel", is_flag=True, help="The sources are translations: compare their tokens."
    ),
    click.option(
        "--min-documents",
        metavar="N",
        type=click.IntRange(min=1),
        default=FEW_DOCUMENTS,
        help=f"List the tokens that occur in fewer documents.  [default: {FEW_DOCUMENTS}]",
    ),
    click.option(
        "--pattern",
        metavar="PRESET",
        multiple=True,
        help="For the formats that store none: one for them all, or one for each in order.",
    ),
    click.option(
        "--regex", metavar="RE", multiple=True, help="A regular expression in place of a preset."
    ),
    click.option(
        "--normalize",
        "forms",
        type=click.Choice([*get_args(Normalize), "none"]),
        multiple=True,
        help="The normal form that goes with each pattern, or with them all.",
    ),
    click.option(
        "--special",
        "special_tokens",
        metavar="TOKEN",
        multiple=True,
        help="A special token that no TOKENIZER stores. Repeatable.",
    ),
    storage_flag("--output-storage-option output_storage_options", "the page"),
]


@click.command("eval")
@click.argument("tokenizers", nargs=-1, required=True, metavar="TOKENIZER...")
@flags(_OWN, flags_of("steps", ReadOptions, "input_storage_options", RunOptions, "split_size"))
def evaluate(
    tokenizers: tuple[str, ...],
    as_json: bool,
    html: str | None,
    parallel: bool,
    min_documents: int,
    **given: Any,
) -> None:
    """Compare how tokenizers encode each input, or each source of a config file."""
    config, recipes = _config_and_recipes(given)
    import msgspec

    from ray_bpe.evaluation.table import render_table
    from ray_bpe.jobs.evaluate import Evaluation
    from ray_bpe.storage.location import Location

    page = Location.of(html, config.output_storage_options) if html else None
    if page and page.is_folder():
        raise ConfigError(f"{page} is a folder: give --html a file's name, such as report.html")
    evaluation = Evaluation(tokenizers, config, recipes)
    report = evaluation.run(parallel, min_documents)
    # The standard library escapes all but ASCII, so that no token can drive a terminal.
    click.echo(json.dumps(msgspec.to_builtins(report)) if as_json else render_table(report))
    if page:
        page.write(evaluation.page(report).encode())
        click.echo(f"Wrote {page}", err=True)


def _config_and_recipes(given: dict[str, Any]) -> tuple[Config, list[Recipe]]:
    """A pattern or a normaliser that is given once goes with each of the other kind."""
    named, forms = {key: given.pop(key) for key in ("pattern", "regex")}, given.pop("forms")
    if all(named.values()):
        raise ConfigError("--pattern and --regex are both given: use only one of them")
    configs = [config_of(given | {key: value}) for key in named for value in named[key]]
    configs = configs or [config_of(given)]
    recipes = [config.given_recipe for config in configs]
    if not forms:
        return configs[0], recipes
    if len(recipes) != len(forms) and min(len(recipes), len(forms)) > 1:
        raise ConfigError("give --normalize once, or once for each pattern: none leaves text alone")
    pairs = islice(zip(cycle(recipes), cycle(forms)), max(len(recipes), len(forms)))
    return configs[0], [Recipe(r.steps, None if form == "none" else form) for r, form in pairs]
