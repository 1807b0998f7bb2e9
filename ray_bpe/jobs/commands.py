"""Each command's job, and the way back from what it prints to what its function returns."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ray_bpe.errors import ConfigError, StorageError
from ray_bpe.settings.specs import Spec

if TYPE_CHECKING:
    from ray_bpe.jobs.lifecycle import BaseJob

# As text, since a job compiles the kernels of all that it imports.
_JOBS = {
    "train": "train:Train",
    "count": "count:Count",
    "tokenize": "tokenize:Tokenize",
    "eval": "evaluate:Evaluate",
    "prune": "prune:Prune",
}


def job_of(spec: Spec) -> "BaseJob[Any, Any, Any]":
    job: BaseJob[Any, Any, Any] = resolve_name(f"{__package__}.{_JOBS[spec.command]}")(spec)
    return job


def result_of(summary: dict[str, Any], storage_options: Mapping[str, Any]) -> Any:
    """An estimate and the report of `eval` are printed as they are returned."""
    command = None if "estimate" in summary else summary.get("command")
    if command == "count":
        return None
    if command == "tokenize":
        from ray_bpe.token_shards.folder import Manifest

        return {key: summary[key] for key in Manifest.__struct_fields__ if key in summary}
    return _tokenizer_of(summary, storage_options) if command else summary


def _tokenizer_of(summary: dict[str, Any], storage_options: Mapping[str, Any]) -> Any:
    from ray_bpe.formats.folder import read_run
    from ray_bpe.formats.reading import read_model
    from ray_bpe.storage.location import Location
    from ray_bpe.tokenizer.tokenizer import Tokenizer

    url = summary["tokenizer"]
    try:
        folder = Location.of(url, storage_options)
        model = read_model(folder / "model.json")
    except (ConfigError, StorageError) as error:
        error.args = (f"the job has written {url}, which this machine cannot read: {error}",)
        raise
    if not (run := read_run(folder)) or run.fingerprint != summary["fingerprint"]:
        raise ConfigError(f"another run has replaced the job's tokenizer in {url}: submit it again")
    return Tokenizer(model)
