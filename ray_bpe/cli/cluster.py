"""The commands of a pipeline: `submit`, `status` and `cancel`."""

from pathlib import Path
from typing import Any

import click

from ray_bpe.cli.flags import storage_flag
from ray_bpe.cli.jobs import JOBS, JobCommand, show
from ray_bpe.cli.output import JSON, output_kept_free, print_json
from ray_bpe.logs import log, one_line

_SERVER: Any = {"metavar": "http://HEAD:8265", "help": "Ray's job server."}
_ADDRESS = click.option("--address", required=True, **_SERVER)
_SUBMITTING = [
    _ADDRESS,
    click.option("--no-wait", is_flag=True, help="Print the job's id, and leave it running."),
    click.option("--no-install", is_flag=True, help="The nodes have the dependencies already."),
    click.option(
        "--wheels",
        metavar="FOLDER",
        type=Path,
        help="Install dependencies from this folder, which every node has, and not from an index.",
    ),
]
_HELP = """Run `{}` as a job on a Ray cluster, which need not have ray-bpe.

Shows the job's log and exits with its exit code. Ctrl-C stops the job. The same settings again
attach to it while it lives.
"""
_OF_OTHERS = "\n`ray-bpe submit count|tokenize|eval|prune ...` runs those in the same way."


def _submit(
    command: JobCommand,
    address: str,
    no_wait: bool,
    no_install: bool,
    wheels: Path | None,
    as_json: bool,
    log_format: str | None,
    **given: Any,
) -> None:
    spec = command.read(command.kind, given)
    from ray_bpe.jobs.submitted import Submission

    submission = Submission(spec, address, no_install, wheels)
    with submission.stopped_if_interrupted(), output_kept_free():
        job = submission.send()
        summary = None if no_wait else submission.follow(job)
    if summary:
        show(spec, summary, as_json)
    elif as_json:
        print_json({"job": job.id, "address": address, "attached": submission.is_attached})
    else:
        click.echo(job.id)


def _submitting(job: JobCommand, more_help: str = "") -> Any:
    return job.command(_submit, _HELP.format(job.kind.command) + more_help, _SUBMITTING, "address")


class _Submit(click.Command):
    """A job takes no relative path, so a command's name can never be meant as an input."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any
    ) -> click.Context:
        leniently: Any = {"resilient_parsing": True, "allow_interspersed_args": False}
        rest: Any = super().make_context(info_name, args.copy(), **leniently).params["inputs"] or ()
        for job in (job for job in JOBS if rest[:1] == (job.kind.command,)):
            del args[-len(rest)]
            command: click.Command = _submitting(job)
            return command.make_context(f"{info_name} {command.name}", args, parent, **extra)
        return super().make_context(info_name, args, parent, **extra)


_bare = _submitting(JOBS[0], _OF_OTHERS)
submit = _Submit("submit", callback=_bare.callback, params=_bare.params, help=_bare.help)


@click.command()
@click.argument("url")
@click.option("--address", **_SERVER)
@JSON
@storage_flag("--storage-option storage_options", "URL")
def status(url: str, address: str | None, as_json: bool, storage_options: dict[str, Any]) -> None:
    """Show the phase and progress of the run whose output, checkpoint or --status is URL.

    With --address, URL is the id of a submitted job.
    """
    if address:
        from ray_bpe.jobs.submitted import Job

        found = Job(address, url)._status()
    else:
        from ray_bpe.jobs.status import read_status

        found = read_status(url, storage_options)
    if as_json:
        return print_json(found)
    line = found.line() + (f": {found.message}" if found.message else "")
    notes = {"as of": found.updated, "run": found.run, "job": found.job}
    known = ", ".join(f"{name} {value}" for name, value in notes.items() if value)
    click.echo(one_line(f"{line} ({known})" if known else line))


@click.command()
@click.argument("id")
@_ADDRESS
@JSON
def cancel(id: str, address: str, as_json: bool) -> None:
    """Stop the submitted job ID. To resume it, submit it again."""
    from ray_bpe.jobs.submitted import Job

    (job := Job(address, id)).cancel()
    log.info("The job %s is %s.", id, (found := job._status()).line())
    if as_json:
        print_json(found)
