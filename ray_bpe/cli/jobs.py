"""The commands that run a job, here or on a cluster that this process joins."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, get_args

import click
import msgspec

from ray_bpe.cli.flags import CONFIG, INPUTS, Flag, flags, flags_of, input_flag, spec_of
from ray_bpe.cli.output import JSON, LOG_FORMAT, output_kept_free, print_json
from ray_bpe.errors import ConfigError
from ray_bpe.jobs.commands import job_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.specs import (
    CountSpec,
    EvalSpec,
    GivenRecipe,
    PruneSpec,
    Spec,
    TokenizeSpec,
    TrainSpec,
)
from ray_bpe.settings.vocabulary import Normalize

_TOKENIZER = click.argument("tokenizer", required=False, metavar="TOKENIZER")


@dataclass(frozen=True)
class JobCommand:
    """What a job takes on a command line, whether it runs here or is submitted."""

    kind: type[Spec]
    help: str
    arguments: Sequence[Flag]
    without: Collection[str] = ()  # the settings that get no flag
    read: Callable[[Any, dict[str, Any]], Spec] = spec_of

    def command(
        self, run: Callable[..., None], help: str, more: Sequence[Flag] = (), without: str = ""
    ) -> Callable[..., None]:
        settings = flags_of(self.kind, [*self.without, without])
        each = flags(*self.arguments, *more, CONFIG, *settings, JSON, LOG_FORMAT)
        return click.command(self.kind.command, help=help)(each(functools.partial(run, self)))

    @property
    def local(self) -> Any:
        return self.command(_run, self.help)


def _run(command: JobCommand, as_json: bool, log_format: str | None, **given: Any) -> None:
    spec = command.read(command.kind, given)
    spec.require(*spec.required, *spec.required_of_commands)
    job = job_of(spec)
    with output_kept_free():
        summary = job.dry_run() if spec.dry_run else job.summary(job.run())
    show(spec, summary, as_json)


def show(spec: Spec, summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(summary)
    elif spec.dry_run:
        from ray_bpe.jobs.estimate import render_estimate

        click.echo(render_estimate(summary["estimate"]))
    elif isinstance(spec, EvalSpec):
        from ray_bpe.evaluation.figures import Report
        from ray_bpe.evaluation.table import render_table

        click.echo(render_table(msgspec.convert(summary, Report)))


def _eval_spec(kind: type[EvalSpec], given: dict[str, Any]) -> EvalSpec:
    """A pattern or a normaliser that is given once goes with each of the other kind."""
    named, forms = {key: given.pop(key) for key in ("pattern", "regex")}, given.pop("forms")
    if all(named.values()):
        raise ConfigError("--pattern and --regex are both given: use only one of them")
    specs = [spec_of(kind, given | {key: value}) for key in named for value in named[key]]
    if not (specs or forms):
        return spec_of(kind, given)
    specs = specs or [spec_of(kind, given)]
    recipes = list(map(Recipe.given_in, specs))
    if forms:
        if len(recipes) != len(forms) and min(len(recipes), len(forms)) > 1:
            raise ConfigError(
                "give --normalize once, or once for each pattern: none leaves text alone"
            )
        pairs = islice(zip(cycle(recipes), cycle(forms)), max(len(recipes), len(forms)))
        recipes = [Recipe(r.steps, None if form == "none" else form) for r, form in pairs]
    each = tuple(GivenRecipe(steps=r.steps, normalize=r.normalize) for r in recipes)
    return replace(specs[0], recipes=each)


JOBS = (
    JobCommand(
        TrainSpec,
        "Train a tokenizer on files, folders and globs at any fsspec URL.\n\n"
        "The same command again resumes, or says that the output is up to date.",
        [INPUTS],
    ),
    JobCommand(CountSpec, "Count pretokens once, for `train --counts`.", [INPUTS]),
    JobCommand(
        TokenizeSpec,
        "Encode files, folders and globs, and write the ids as shards for a training framework."
        "\n\nThe same command again makes only the shards that are missing or damaged.",
        [_TOKENIZER, INPUTS],
    ),
    JobCommand(
        PruneSpec,
        "Remove the tokens of TOKENIZER that a corpus needs least.\n\nBytes, special tokens and "
        "added tokens stay. The ids close up, and id_map.json links them to the old ones.",
        [input_flag("A file, folder or glob to count the tokens on."), _TOKENIZER],
        without=["seed"],
    ),
    JobCommand(
        EvalSpec,
        "Compare how tokenizers encode each input, or each source of a config file.",
        [
            click.argument("tokenizers", nargs=-1, metavar="TOKENIZER..."),
            input_flag("A file, folder or glob, reported as one source."),
            click.option(
                "--pattern",
                metavar="PRESET",
                multiple=True,
                help="For the formats that store none: one for them all, or one for each in order.",
            ),
            click.option(
                "--regex", metavar="RE", multiple=True, help="An expression in place of a preset."
            ),
            click.option(
                "--normalize",
                "forms",
                type=click.Choice([*get_args(Normalize), "none"]),
                multiple=True,
                help="The normal form that goes with each pattern, or with them all.",
            ),
        ],
        ("output", "overwrite", "seed", "special_token_ids", "pattern", "regex", "normalize"),
        _eval_spec,
    ),
)
