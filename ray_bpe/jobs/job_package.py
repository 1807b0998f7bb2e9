"""What a submitted job takes along: this package, the settings, and what to install."""

import contextlib
import shutil
import socket
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
from fsspec.core import split_protocol
from fsspec.implementations.local import make_path_posix

from ray_bpe.errors import ConfigError, RayBpeError
from ray_bpe.logs import log
from ray_bpe.runtime.engines import job_id
from ray_bpe.settings.fields import settings_of
from ray_bpe.settings.specs import Spec
from ray_bpe.storage.credentials import literal_secrets, redact
from ray_bpe.storage.location import EXTRAS, Location
from ray_bpe.storage.versioned import fingerprint

SETTINGS_FILE = "ray_bpe/settings.yaml"

_PACKAGE = Path(__file__).parents[1]
_JOB_FOLDER = "/runtime_resources/working_dir_files/"
_VARIABLE_REMEDY = "${VARIABLE}, and set that variable on the cluster's head"


def name_of(spec: Spec) -> str:
    """Jobs with the same settings have the same name."""
    return f"ray-bpe-{spec.command}-{fingerprint(_settings(spec))}"


def entrypoint(spec: Spec) -> str:
    """It holds none of the user's text: the cluster gives it to a shell, and shows it to all."""
    # Any other working folder may hold another ray_bpe, which the driver and workers would prefer.
    return (
        """cd "$(python -P -c 'import ray_bpe; print(*ray_bpe.__path__)')/.." && """
        f"exec python -m ray_bpe {spec.command} --config {SETTINGS_FILE} --json --log-format json"
    )


def check_portable(spec: Spec) -> None:
    """Refuse settings that must not leave this machine, or would mean something else there."""
    for key in ("input_storage_options", "output_storage_options"):
        if secrets := literal_secrets(getattr(spec, key)):
            raise ConfigError(
                f"{key}: {secrets[0]!r} is a secret, and the cluster stores a job's settings: "
                f"write it as {_VARIABLE_REMEDY}"
            )
    for key, url in _urls(spec):
        if redact(url) != url:
            raise ConfigError(
                f"{key}: {redact(url)} holds credentials, and the cluster stores a job's "
                f"settings: move them to a storage option written as {_VARIABLE_REMEDY}"
            )
        if _is_local(url) and not _links(url)[-1][1].startswith(("/", "~")):
            raise ConfigError(
                f"{key}: {url} is a relative path, and a job runs in a temporary folder on the "
                "cluster: give a URL, or an absolute path on a disk that all nodes share"
            )
    if paths := _local_paths(spec):
        log.info("The job will use %s on the cluster, and not on this machine.", paths[0])


@contextlib.contextmanager
def on_the_head(spec: Spec) -> Iterator[None]:
    """Surround a run that may be a submitted job, whose paths were written on another machine."""
    output = getattr(spec, "output", None)
    if job_id() and output and _is_local(output) and _JOB_FOLDER in Location.of(output).real_url:
        raise ConfigError(
            f"the output {output} lies in the job's working folder, which Ray deletes: give a URL, "
            "or an absolute path on a disk that all nodes share"
        )
    try:
        yield
    except RayBpeError as error:
        paths = _local_paths(spec) if job_id() else []
        if any(path in str(error) and not Path(path).exists() for path in paths):
            error.args = (
                f"{error}; the job looked on the cluster's head ({socket.gethostname()}), and "
                "nothing is uploaded: use object storage, or a disk that all nodes share",
            )
        raise


def pack(spec: Spec, folder: Path) -> Path:
    """Return a copy of the package, with the settings in it and no .gitignore for Ray to obey."""
    import yaml  # slow to import, and every job imports this file

    ignore = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copytree(_PACKAGE, folder / "ray_bpe", ignore=ignore)
    (folder / SETTINGS_FILE).write_text(yaml.safe_dump(_settings(spec)), "utf-8")
    return folder / "ray_bpe"


def _settings(spec: Spec) -> dict[str, Any]:
    # With no address, a job's driver joins the cluster that runs it.
    settings: dict[str, Any] = msgspec.to_builtins(replace(spec, address=None))
    # Whether a text field was given decides how a CSV is read, so the default is not sent.
    if not spec.names_fields:
        del settings["text_field"]
    return settings


def pip_settings(spec: Spec, wheels: Path | None) -> dict[str, Any]:
    """Return the `pip` of a `runtime_env`. pip keeps what a node has, if its version will do."""
    from packaging.requirements import Requirement

    protocols = {protocol for _, url in _urls(spec) for protocol, _ in _links(url)}
    extras = {EXTRAS[protocol] for protocol in protocols if protocol in EXTRAS}
    if spec.command in ("eval", "tokenize") and not wheels:  # some tokenizers need their libraries
        extras.add("compare")
    if getattr(spec, "sentencepiece", ()) and not wheels:  # for its normalisation maps
        extras.add("sentencepiece")
    packages = []
    for requirement in map(Requirement, metadata.requires("ray-bpe") or ()):
        # Any other marker speaks of the cluster's Python, and is left to its pip.
        if (marker := requirement.marker) and "extra" in str(marker):
            if not any(marker.evaluate({"extra": extra}) for extra in extras):
                continue
            requirement.marker = None
        if requirement.name != "ray":  # a job must run the cluster's own
            packages.append(str(requirement))
    options = ["--disable-pip-version-check", "--no-cache-dir"]
    if wheels:
        options += ["--no-index", f"--find-links={wheels.absolute()}"]
    return {"packages": packages, "pip_install_options": options}


def _urls(spec: Spec) -> Iterator[tuple[str, str]]:
    """Yield every URL of the settings, with the key that holds it."""
    yield from (("sources", url) for source in spec.sources for url in source.paths)
    yield from (("sources", source.parity_text) for source in spec.sources if source.parity_text)
    for key, setting in settings_of(type(spec)).items():
        if setting.is_url and (value := getattr(spec, key)):
            yield from ((key, url) for url in (value if setting.is_list else [value]))


def _local_paths(spec: Spec) -> list[str]:
    return [make_path_posix(_links(url)[-1][1]) for _, url in _urls(spec) if _is_local(url)]


def _is_local(url: str) -> bool:
    return _links(url)[-1][0] in (None, "file", "local")


def _links(url: str) -> list[tuple[str | None, str]]:
    """Return the protocols and paths of a chain such as `simplecache::s3://bucket/key`."""
    return [split_protocol(link) for link in url.split("::")]
