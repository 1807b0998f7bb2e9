"""What `ray-bpe submit` ships and refuses. These tests need no cluster."""

import dataclasses
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ray_bpe.errors import ConfigError
from ray_bpe.jobs import job_package
from ray_bpe.settings.config import make_config, make_spec
from ray_bpe.settings.specs import EvalSpec, TrainSpec

from helpers import ROOT, run_cli

SETTINGS = {"inputs": "s3://corpus/texts", "output": "s3://models/a", "vocab_size": 300}
FLAGS = ["s3://corpus/texts", "--output", "s3://models/a", "--vocab-size", 300]
URL_KEYS = ["inputs", "sources", "counts", "from_tokenizer", "output", "checkpoint"]


@pytest.fixture(autouse=True)
def current_requirements(monkeypatch):
    """An editable install keeps the metadata of the day that it was made."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].items()
    optional = [f"{need}; extra == '{name}'" for name, needs in extras for need in needs]
    monkeypatch.setattr(
        job_package.metadata, "requires", lambda _: project["dependencies"] + optional
    )


def config_with(key, value):
    if key == "sources":
        return make_config(sources=[{"name": "web", "paths": value}])
    return make_config(**SETTINGS | {key: value})


def package_names(**settings):
    packages = job_package.pip_settings(make_config(**settings), None)["packages"]
    assert not any("extra" in package for package in packages)
    return {Requirement(package).name for package in packages}


def test_settings_arrive_unchanged_but_for_the_address(tmp_path):
    config = make_config(
        sources=[{"name": "web", "paths": "s3://corpus/$(a) 'b'*", "share": 1, "max_bytes": "1GB"}],
        special_tokens=["null", "1e3", "\x85\u2028 é\n", "${HOME}"],
        regex=r"\p{L}+|[^\p{L}]",
        input_storage_options={"secret": "${SECRET}", "config_kwargs": {"read_timeout": 5}},
        vocab_size="300,4000",
        address="local",
    )
    job_package.pack(config, tmp_path)
    arrived = make_config(tmp_path / job_package.SETTINGS_FILE)
    assert arrived == dataclasses.replace(config, address=None)


def test_every_module_is_packed_and_no_bytecode(tmp_path):
    job_package.pack(make_config(**SETTINGS), tmp_path)
    packed = {path.relative_to(tmp_path) for path in tmp_path.rglob("*.py*")}
    assert packed == {path.relative_to(ROOT) for path in (ROOT / "ray_bpe").rglob("*.py")}


def test_dependencies_follow_the_urls_and_leave_ray_alone():
    plain = package_names(inputs="/data", output="/models/a")
    assert {"numba", "pyarrow", "regex"} <= plain
    assert plain.isdisjoint({"ray", "ray-bpe", "pytest", "s3fs", "gcsfs", "adlfs"})
    assert package_names(inputs="simplecache::gs://corpus", output="s3://a/b") == plain | {
        "gcsfs",
        "s3fs",
    }
    assert package_names(inputs="/data", checkpoint="az://a/b") == plain | {"adlfs"}
    assert package_names(inputs="abfss://c@me.dfs.core.windows.net/a") == plain | {"adlfs"}
    assert package_names(inputs="hf://datasets/me/texts") == plain | {"huggingface-hub"}


def test_a_dependency_of_some_pythons_is_left_to_the_clusters_pip():
    packages = job_package.pip_settings(make_config(**SETTINGS), None)["packages"]
    assert any("zstd" in package and "python_version" in package for package in packages)


def test_a_wheel_folder_replaces_the_index():
    pip = job_package.pip_settings(make_config(**SETTINGS), Path("/shared/my wheels"))
    assert {"--no-index", "--find-links=/shared/my wheels"} <= set(pip["pip_install_options"])


@pytest.mark.parametrize("key", URL_KEYS)
@pytest.mark.parametrize("url", ["data", "../data/*.txt", "file://data", "zip://*::data.zip"])
def test_relative_paths_are_refused(key, url):
    with pytest.raises(ConfigError, match=f"^{key}: .* is a relative path"):
        job_package.check_portable(config_with(key, url))


@pytest.mark.parametrize("url", ["/data", "~/data", "file:///data", "simplecache::s3://a/b"])
def test_urls_that_every_node_can_follow_are_shipped_as_written(url, tmp_path):
    job_package.check_portable(config := config_with("inputs", url))
    job_package.pack(config, tmp_path)
    assert make_config(tmp_path / job_package.SETTINGS_FILE).inputs == (url,)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, "sftp://me:hunter2@127.0.0.1/data") for key in URL_KEYS),
        ("inputs", "https://127.0.0.1/data.txt?signature=hunter2"),
        ("input_storage_options", {"secret": "hunter2"}),
        ("input_storage_options", {"endpoint_url": "http://me:hunter2@127.0.0.1"}),
        ("output_storage_options", {"client_kwargs": {"aws_secret_access_key": "hunter2"}}),
        ("output_storage_options", {"auth": ["me", "hunter2"]}),
    ],
)
def test_literal_secrets_are_refused_unseen(key, value):
    with pytest.raises(ConfigError, match=rf"^{key}: .*\$\{{VARIABLE\}}") as refusal:
        job_package.check_portable(config_with(key, value))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--address", "127.0.0.1:9", *FLAGS], "write it as http://HEAD:8265"),
        (["--address", "http://me:hunter2@127.0.0.1:9", *FLAGS], "'http://***@127.0.0.1:9'"),
        (["--address", "http://127.0.0.1:9", *FLAGS, "--no-install", "--wheels=/w"], "keep one"),
        (["--address", "http://127.0.0.1:9", *FLAGS, "--checkpoint", "here"], "relative path"),
        (["--address", "http://127.0.0.1:9", "s3://corpus/texts"], "vocab_size is not set"),
    ],
)
def test_bad_arguments_are_one_line(arguments, message):
    (line,) = run_cli("submit", *arguments, code=2).stderr.splitlines()
    assert message in line


def test_an_unreachable_head_is_one_line():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        (line,) = run_cli("submit", "--address", address, *FLAGS, code=75).stderr.splitlines()
    assert line.startswith(f"Error: no Ray job server answers at {address}")


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "ray_bpe", "submit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "ray_bpe.cli.jobs" in imported
    assert imported.isdisjoint({"ray", "numba", "numpy", "pyarrow", "fsspec", "aiohttp"})


@pytest.mark.parametrize("given", [{}, {"text_field": "text"}])
def test_a_csv_is_read_on_the_cluster_as_it_would_be_here(given, tmp_path):
    job_package.pack(make_config(inputs="s3://b/news.csv", **given), tmp_path)
    arrived = make_config(tmp_path / job_package.SETTINGS_FILE)
    assert arrived.names_fields == bool(given)


def test_only_the_same_settings_have_the_same_name():
    def name(**more):
        return job_package.name_of(make_spec(TrainSpec, **SETTINGS | more))

    options = [
        {"anon": True, "endpoint_url": "http://a"},
        {"endpoint_url": "http://a", "anon": True},
    ]
    assert len({name(input_storage_options=each, address="auto") for each in options}) == 1
    assert (
        len({name(), name(vocab_size=301), name(output="s3://models/b"), name(dry_run=True)}) == 4
    )


def test_evals_recipes_and_tokenizers_travel_and_its_page_is_no_relative_path(tmp_path):
    recipes = [{"steps": ["gpt2"]}, {"steps": ["a|b"], "normalize": "nfc"}]
    spec = make_spec(EvalSpec, tokenizers=["/a", "/b"], inputs="/c", recipes=recipes)
    job_package.pack(spec, tmp_path)
    assert make_spec(EvalSpec, tmp_path / job_package.SETTINGS_FILE) == spec
    with pytest.raises(ConfigError, match=r"^html: .* is a relative path"):
        job_package.check_portable(dataclasses.replace(spec, html="page.html"))
