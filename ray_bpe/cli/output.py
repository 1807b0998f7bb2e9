"""What a command prints for a program: one object on standard output, and events as its log."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

import click
import msgspec

JSON = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
LOG_FORMAT = click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    help="With json, each line of standard error is an event.  [default: text]",
)


@click.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
@JSON
@LOG_FORMAT
def _wishes(**_: Any) -> None: ...


def wishes_in(arguments: list[str]) -> tuple[bool, bool]:
    """Say whether --json and events are asked for. They apply to a wrong command line too."""
    found = _wishes.make_context(None, arguments, resilient_parsing=True).params
    return bool(found["as_json"]), found["log_format"] == "json"


def print_json(value: Any) -> None:
    """The standard library escapes all but ASCII, so that no text can drive a terminal."""
    click.echo(json.dumps(msgspec.to_builtins(value)))


@contextlib.contextmanager
def output_kept_free() -> Iterator[None]:
    """Ray prints its autoscaler's news to standard output."""
    with contextlib.redirect_stdout(sys.stderr):
        yield
