"""This module defines the commands `submit` and `submit tokenize`."""

import tempfile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import click

from ray_bpe.cli.options import Flag, config_of, flags, flags_of
from ray_bpe.cli.tokenize import tokenize_config, tokenize_flags
from ray_bpe.errors import ConfigError
from ray_bpe.settings.config import GROUPS, Config

_JOB_FLAGS: list[Flag] = [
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


class _Submission(NamedTuple):
    """The values of `_JOB_FLAGS`."""

    address: str
    no_wait: bool
    no_install: bool
    wheels: Path | None

    @staticmethod
    def taken_from(given: dict[str, Any]) -> "_Submission":
        submission = _Submission(*map(given.pop, _Submission._fields))
        if submission.no_install and submission.wheels:
            raise ConfigError("both --no-install and --wheels are given: keep one")
        return submission

    def run(self, command: Literal["train", "tokenize"], config: Config) -> None:
        from ray_bpe.jobs.job_package import check_portable, entrypoint, pack, pip_settings

        check_portable(config)
        from ray_bpe.runtime.submission import Job

        job = Job(self.address)
        with job.stopped_if_interrupted():
            with tempfile.TemporaryDirectory(prefix="ray_bpe-") as folder:
                pack(config, Path(folder))
                pip = None if self.no_install else pip_settings(config, self.wheels)
                job.start(entrypoint(command), Path(folder), pip)
            code = 0 if self.no_wait else job.follow()
        if self.no_wait:
            click.echo(job.id)
        click.get_current_context().exit(code)


class _Submit(click.Command):
    """A job takes no relative path, so the word `tokenize` can never be meant as an input."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any
    ) -> click.Context:
        if args[:1] == ["tokenize"]:
            return _submit_tokenize.make_context(f"{info_name} tokenize", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)


@click.command(cls=_Submit)
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@flags(_JOB_FLAGS, flags_of(*GROUPS, without=["address"]))
def submit(**given: Any) -> None:
    """Run `train` as a job on a Ray cluster, which need not have ray-bpe.

    Shows the job's log and exits with its exit code. Ctrl-C stops the job.
    `ray-bpe submit tokenize ...` runs `tokenize` in the same way.
    """
    submission = _Submission.taken_from(given)
    config = config_of(given)
    config.require("vocab_size", "output")
    submission.run("train", config)


@click.command()
@flags(_JOB_FLAGS, tokenize_flags("address"))
def _submit_tokenize(**given: Any) -> None:
    """Run `tokenize` as a job on a Ray cluster, which need not have ray-bpe."""
    submission = _Submission.taken_from(given)
    submission.run("tokenize", tokenize_config(given))
