"""The commands that run a job: here, on a cluster that this process joins, or by submitting it."""

import json
import tempfile
from itertools import cycle, islice
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from ray_bpe.cli.flags import CONFIG, INPUTS, flags, flags_of, input_flag, spec_of
from ray_bpe.errors import ConfigError
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.specs import CountSpec, EvalSpec, PruneSpec, Spec, TokenizeSpec, TrainSpec
from ray_bpe.settings.vocabulary import Normalize

TOKENIZER = click.argument("tokenizer", required=False, metavar="TOKENIZER")
_NOT_OF_EVAL = ("output", "overwrite", "seed", "special_token_ids", "pattern", "regex", "normalize")
_JOB_FLAGS = [
    click.option("--address", metavar="http://HEAD:8265", required=True, help="Ray's job server."),
    click.option("--no-wait", is_flag=True, help="Print the job's id, and leave it running."),
    click.option("--no-install", is_flag=True, help="The nodes have the dependencies already."),
    click.option(
        "--wheels",
        metavar="FOLDER",
        type=Path,
        help="Install dependencies from this folder, which every node has, and not from an index.",
    ),
]


@click.command()
@flags(INPUTS, CONFIG, *flags_of(TrainSpec))
def train(**given: Any) -> None:
    """Train a tokenizer on files, folders and globs at any fsspec URL.

    The same command again resumes, or says that the output is up to date.
    """
    (spec := spec_of(TrainSpec, given)).require("vocab_size", "output")
    from ray_bpe.jobs.train import Train

    Train(spec).run()


@click.command()
@flags(INPUTS, CONFIG, *flags_of(CountSpec))
def count(**given: Any) -> None:
    """Count pretokens once, for `train --counts`."""
    spec = spec_of(CountSpec, given)
    from ray_bpe.jobs.count import Count

    Count(spec).run()


@click.command()
@flags(TOKENIZER, INPUTS, CONFIG, *flags_of(TokenizeSpec, without=["seed", "temperature"]))
def tokenize(**given: Any) -> None:
    """Encode files, folders and globs, and write the ids as shards for a training framework.

    The same command again makes only the shards that are missing or damaged.
    """
    spec = spec_of(TokenizeSpec, given)
    from ray_bpe.jobs.tokenize import Tokenize

    Tokenize(spec).run()


@click.command()
@input_flag("A file, folder or glob to count the tokens on.")
@flags(TOKENIZER, CONFIG, *flags_of(PruneSpec, without=["seed"]))
def prune(**given: Any) -> None:
    """Remove the tokens of TOKENIZER that a corpus needs least.

    Bytes, special tokens and added tokens stay. The ids close up, and id_map.json links them to
    the old ones.
    """
    spec = spec_of(PruneSpec, given)
    from ray_bpe.jobs.prune import Prune

    Prune(spec).run()


@click.command("eval")
@click.argument("tokenizers", nargs=-1, required=True, metavar="TOKENIZER...")
@input_flag("A file, folder or glob, reported as one source.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--pattern",
    metavar="PRESET",
    multiple=True,
    help="For the formats that store none: one for them all, or one for each in order.",
)
@click.option("--regex", metavar="RE", multiple=True, help="An expression in place of a preset.")
@click.option(
    "--normalize",
    "forms",
    type=click.Choice([*get_args(Normalize), "none"]),
    multiple=True,
    help="The normal form that goes with each pattern, or with them all.",
)
@flags(CONFIG, *flags_of(EvalSpec, without=_NOT_OF_EVAL))
def evaluate(tokenizers: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Compare how tokenizers encode each input, or each source of a config file."""
    spec, recipes = _spec_and_recipes(given)
    from ray_bpe.evaluation.table import render_table
    from ray_bpe.jobs.evaluate import Evaluate

    report = Evaluate(spec, tokenizers, recipes).run()
    # The standard library escapes all but ASCII, so that no token can drive a terminal.
    click.echo(json.dumps(msgspec.to_builtins(report)) if as_json else render_table(report))


def _spec_and_recipes(given: dict[str, Any]) -> tuple[EvalSpec, list[Recipe]]:
    """A pattern or a normaliser that is given once goes with each of the other kind."""
    named, forms = {key: given.pop(key) for key in ("pattern", "regex")}, given.pop("forms")
    if all(named.values()):
        raise ConfigError("--pattern and --regex are both given: use only one of them")
    specs = [spec_of(EvalSpec, given | {key: value}) for key in named for value in named[key]]
    specs = specs or [spec_of(EvalSpec, given)]
    recipes = list(map(Recipe.given_in, specs))
    if not forms:
        return specs[0], recipes
    if len(recipes) != len(forms) and min(len(recipes), len(forms)) > 1:
        raise ConfigError("give --normalize once, or once for each pattern: none leaves text alone")
    pairs = islice(zip(cycle(recipes), cycle(forms)), max(len(recipes), len(forms)))
    return specs[0], [Recipe(r.steps, None if form == "none" else form) for r, form in pairs]


class _Submit(click.Command):
    """A job takes no relative path, so the word `tokenize` can never be meant as an input."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any
    ) -> click.Context:
        if args[:1] == ["tokenize"]:
            return _submit_tokenize.make_context(f"{info_name} tokenize", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)


@click.command(cls=_Submit)
@flags(INPUTS, *_JOB_FLAGS, CONFIG, *flags_of(TrainSpec, without=["address"]))
def submit(**given: Any) -> None:
    """Run `train` as a job on a Ray cluster, which need not have ray-bpe.

    Shows the job's log and exits with its exit code. Ctrl-C stops the job.
    `ray-bpe submit tokenize ...` runs `tokenize` in the same way.
    """
    _run("train", TrainSpec, **given)


@click.command()
@flags(TOKENIZER, INPUTS, *_JOB_FLAGS, CONFIG)
@flags(*flags_of(TokenizeSpec, without=["address", "seed", "temperature"]))
def _submit_tokenize(**given: Any) -> None:
    """Run `tokenize` as a job on a Ray cluster, which need not have ray-bpe."""
    _run("tokenize", TokenizeSpec, **given)


def _run(
    command: str,
    kind: type[Spec],
    address: str,
    no_wait: bool,
    no_install: bool,
    wheels: Path | None,
    **given: Any,
) -> None:
    from ray_bpe.jobs.job_package import check_portable, entrypoint, pack, pip_settings

    if no_install and wheels:
        raise ConfigError("both --no-install and --wheels are given: keep one")
    (spec := spec_of(kind, given)).require(*kind.required, "output")
    check_portable(spec)
    from ray_bpe.runtime.submission import SubmittedJob

    job = SubmittedJob(address)
    with job.stopped_if_interrupted():
        with tempfile.TemporaryDirectory(prefix="ray_bpe-") as folder:
            pack(spec, Path(folder))
            pip = None if no_install else pip_settings(spec, wheels)
            job.start(entrypoint(command), Path(folder), pip)
        code = 0 if no_wait else job.follow()
    if no_wait:
        click.echo(job.id)
    click.get_current_context().exit(code)


JOBS = train, count, evaluate, tokenize, prune, submit
