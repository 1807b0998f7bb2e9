"""`submit` and `submit tokenize`, which send a job to a cluster."""

import tempfile
from pathlib import Path
from typing import Any

import click

from ray_bpe.cli.flags import CONFIG, INPUTS, flags, flags_of, spec_of
from ray_bpe.cli.jobs import TOKENIZER
from ray_bpe.errors import ConfigError
from ray_bpe.settings.specs import Spec, TokenizeSpec, TrainSpec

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
    from ray_bpe.runtime.submission import Job

    job = Job(address)
    with job.stopped_if_interrupted():
        with tempfile.TemporaryDirectory(prefix="ray_bpe-") as folder:
            pack(spec, Path(folder))
            pip = None if no_install else pip_settings(spec, wheels)
            job.start(entrypoint(command), Path(folder), pip)
        code = 0 if no_wait else job.follow()
    if no_wait:
        click.echo(job.id)
    click.get_current_context().exit(code)
