"""The public interface as plain data, so that releases can be compared.

At a release, store its description: python tests/surface.py > tests/fixtures/release-X/surface.json
"""

import contextlib
import functools
import inspect
import json
import tempfile
from pathlib import Path

import msgspec
from click.testing import CliRunner

import ray_bpe
from ray_bpe.cli import cli


def parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name, "default": repr(p.default)}
        for p in inspect.signature(function).parameters.values()
    ]


def python_names():
    """Each exported name and each public member of a class, with its parameters if it has any."""
    found = {}
    for name in ray_bpe.__all__:
        value = getattr(ray_bpe, name)
        takes_settings_or_message = name in ("Config", "RayBpeError")
        found[name] = None if takes_settings_or_message else parameters(value)
        for member in dir(value) if inspect.isclass(value) and name != "RayBpeError" else ():
            if not member.startswith("_"):
                inner = getattr(value, member)
                found[f"{name}.{member}"] = parameters(inner) if inspect.isroutine(inner) else None
    return found


def flags():
    submitted = cli.commands["submit"].make_context("", ["tokenize"], resilient_parsing=True)
    commands = cli.commands | {"submit-tokenize": submitted.command}
    return {
        f"{name} {spelling}": {
            "takes_value": not getattr(parameter, "is_flag", False),
            "repeats": parameter.multiple or parameter.nargs == -1,
            "required": parameter.required,
        }
        for name, command in commands.items()
        for parameter in command.params
        for spelling in parameter.opts
    }


def config_defaults():
    config = ray_bpe.Config()
    (source,) = ray_bpe.Config(inputs=("x",)).all_sources()
    nested = {f"sources.{key}": value for key, value in msgspec.to_builtins(source).items()}
    return json.loads(json.dumps(msgspec.to_builtins(config) | nested))


def paths(value, prefix=""):
    if isinstance(value, list):
        return [path for item in value[:1] for path in paths(item, prefix)]
    if not isinstance(value, dict):
        return [prefix]
    return [prefix, *(p for key, inner in value.items() for p in paths(inner, f"{prefix}/{key}"))]


@functools.cache
def outputs():
    """The keys of each JSON document that the docs describe."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("corpus.txt").write_text("low lower lowest")
        ray_bpe.train("corpus.txt", vocab_size=260, output="out")
        documents = {
            "run": json.loads(Path("out/run.json").read_text()),
            "status": json.loads(CliRunner().invoke(cli, ["status", "out", "--json"]).stdout),
            "eval": ray_bpe.evaluate("out", "corpus.txt"),
            "manifest": ray_bpe.tokenize("out", "corpus.txt", output="ids", layout="megatron"),
        }
    # Ray is listed among the versions only if the program has imported it.
    return {name: sorted(set(paths(v)) - {"", "/versions/ray"}) for name, v in documents.items()}


def describe():
    parts = (python_names, flags, config_defaults)
    keys = {f"{name}_keys": found for name, found in outputs().items()}
    return {part.__name__: part() for part in parts} | keys


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
