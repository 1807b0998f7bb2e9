"""The functions that do what the commands do, and `ray_bpe.load`.

With `dry_run=True`, the function of any job returns what `--dry-run --json` prints.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec

from ray_bpe.errors import ConfigError, did_you_mean
from ray_bpe.logs import visible_log
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.config import make_config, make_options, make_spec
from ray_bpe.settings.fields import settings_of
from ray_bpe.settings.specs import (
    FEW_DOCUMENTS,
    SPECS,
    CountSpec,
    EvalSpec,
    PruneSpec,
    TokenizeSpec,
    TrainSpec,
)
from ray_bpe.settings.vocabulary import EditOptions
from ray_bpe.storage.hub_names import path_or_hub, tokenizer_at
from ray_bpe.storage.location import Location, Url
from ray_bpe.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ray_bpe.jobs.lifecycle import BaseJob
    from ray_bpe.jobs.submitted import Job

T = TypeVar("T")


def train(
    inputs: Url | Sequence[Url] | None = None,
    *,
    texts: Any = None,
    config: Url | None = None,
    **settings: Any,
) -> Tokenizer:
    """Train a tokenizer, as `ray-bpe train` does, and return it.

    `settings` are the keys of the YAML file, and override the file that `config` names. Without
    `output`, nothing is written. Of several sizes, the largest is returned.

    `texts` is an iterable of strings, records or batches, a Hugging Face dataset or a Ray Dataset.
    It is read once, from its start, in every call. Merging resumes from a checkpoint if the texts
    give the same counts again.
    """
    from ray_bpe.jobs.texts import TrainOnTexts
    from ray_bpe.jobs.train import Train

    with visible_log():
        spec = make_spec(TrainSpec, config, inputs=inputs, **settings)
        return _run(Train(spec) if texts is None else TrainOnTexts(spec, texts), Tokenizer)


def count(
    inputs: Url | Sequence[Url] | None = None,
    *,
    texts: Any = None,
    config: Url | None = None,
    **settings: Any,
) -> None:
    """Store the counts of files or of `texts` in `output`, for `train(counts=output)`."""
    from ray_bpe.jobs.count import Count
    from ray_bpe.jobs.texts import CountTexts

    with visible_log():
        spec = make_spec(CountSpec, config, inputs=inputs, **settings)
        return _run(Count(spec) if texts is None else CountTexts(spec, texts), lambda _: None)


def evaluate(
    tokenizers: Url | Tokenizer | Sequence[Url | Tokenizer],
    inputs: Url | Sequence[Url] | None = None,
    *,
    parallel: bool = False,
    min_documents: int = FEW_DOCUMENTS,
    config: Url | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Measure tokenizers on each input or source, and return what `ray-bpe eval --json` prints."""
    from ray_bpe.jobs.evaluate import Evaluate

    several = isinstance(tokenizers, Sequence) and not isinstance(tokenizers, str)
    listed: Any = tokenizers if several else [tokenizers]
    # An argument that is left at its default gives way to the config file.
    settings |= {"parallel": parallel} if parallel else {}
    settings |= {"rare_documents": min_documents} if min_documents != FEW_DOCUMENTS else {}
    with visible_log():
        spec = make_spec(EvalSpec, config, inputs=inputs, **settings)
        options = spec.input_storage_options
        named = [t if isinstance(t, Tokenizer) else path_or_hub(t, options) for t in listed]
        return _run(job := Evaluate(spec, named), job.summary)


def tokenize(
    tokenizer: Url,
    inputs: Url | Sequence[Url] | None = None,
    *,
    config: Url | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Write a corpus as token shards, as `ray-bpe tokenize` does, and return their manifest."""
    from ray_bpe.jobs.tokenize import Tokenize
    from ray_bpe.token_shards.folder import Manifest

    if not isinstance(tokenizer, str | os.PathLike):
        raise ConfigError(
            "the manifest names the tokenizer, so it must be stored: give its URL, such as the "
            "output of train"
        )
    with visible_log():
        spec = make_spec(TokenizeSpec, config, tokenizer=tokenizer, inputs=inputs, **settings)
        return _run(Tokenize(spec), Manifest.as_dict)


def prune(
    tokenizer: Url,
    inputs: Url | Sequence[Url] | None = None,
    *,
    config: Url | None = None,
    **settings: Any,
) -> Tokenizer:
    """Write a smaller tokenizer to `output`, as `ray-bpe prune` does, and return it."""
    from ray_bpe.jobs.prune import Prune

    with visible_log():
        spec = make_spec(PruneSpec, config, tokenizer=tokenizer, inputs=inputs, **settings)
        return _run(Prune(spec), Tokenizer)


def submit(
    command: str,
    /,
    *arguments: Any,
    address: str,
    config: Url | None = None,
    no_install: bool = False,
    wheels: Url | None = None,
    **settings: Any,
) -> "Job":
    """Start a job on the cluster whose job server is at `address`, and return at once.

    `command` is train, count, tokenize, eval or prune, and the other arguments are those of its
    function. If a job with the same settings is alive, that one is returned.
    """
    from ray_bpe.jobs.submitted import Submission

    if not (kind := SPECS.get("eval" if command == "evaluate" else command)):
        raise ConfigError(f"there is no job {command!r}; {did_you_mean(command, SPECS)}")
    if "texts" in settings:
        raise ConfigError("texts cannot be submitted: store them as files, and give their URL")
    keys = ("tokenizer", "tokenizers", "inputs")
    free = [key for key in keys if key in settings_of(kind) and key not in settings]
    if len(arguments) > len(free):
        raise ConfigError(f"{command} takes {' and '.join(free) or 'nothing more'} by position")
    if kind is EvalSpec and "min_documents" in settings:
        settings["rare_documents"] = settings.pop("min_documents")
    with visible_log():
        spec = make_spec(kind, config, **dict(zip(free, arguments, strict=False)), **settings)
        return Submission(spec, address, no_install, Path(wheels) if wheels else None).send()


def status(url: Url, *, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return what `ray-bpe status --json` prints of a run's output, checkpoint or status folder."""
    from ray_bpe.jobs.status import read_status

    found: dict[str, Any] = msgspec.to_builtins(read_status(os.fspath(url), storage_options or {}))
    return found


def convert(
    source: Url,
    dest: Url,
    format: str,
    *,
    source_format: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> list[str]:
    """Write a tokenizer in another format, as `ray-bpe convert` does, and return the files."""
    from ray_bpe.jobs.convert import convert

    with visible_log():
        places = tokenizer_at(source, storage_options), Location.of(dest, storage_options)
        given = make_options(EditOptions, **settings)
        written = convert(*places, format, given, source_format, overwrite, storage_options)
        return list(map(str, written))


def resize(
    model: Url,
    *,
    tokenizer: Url,
    output: Url,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Rewrite a Hugging Face model for another tokenizer, as `ray-bpe resize` does."""
    from ray_bpe.jobs.resize import resize

    with visible_log():
        sources = tokenizer_at(model, storage_options), tokenizer_at(tokenizer, storage_options)
        resize(*sources, Location.of(output, storage_options), overwrite)


def load(
    url: Url,
    *,
    pattern: str | Sequence[str] | None = None,
    normalize: str | None = None,
    add_prefix_space: bool = False,
    special_tokens: Sequence[str] | Mapping[str, int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """Open a tokenizer's folder, or one of its files, at any fsspec URL or by its hub name.

    The four middle options are for formats that do not store them, such as `.tiktoken`. `pattern`
    is a preset or a regular expression, or a list of them as steps. `special_tokens` is a list in
    the order of their ids, or maps each to its id.
    """
    from ray_bpe.formats.reading import read_model

    given = {"normalize": normalize, "add_prefix_space": add_prefix_space}
    recipe = Recipe.given_in(make_config(steps=pattern or None, **given))
    with visible_log():
        location = tokenizer_at(url, storage_options)
    ids = special_tokens if isinstance(special_tokens, Mapping) else None
    specials = () if isinstance(special_tokens, Mapping) else special_tokens
    return Tokenizer(read_model(location, pattern=recipe, specials=specials, special_ids=ids))


def _run(job: "BaseJob[Any, Any, Any]", public: Callable[[Any], T]) -> T:
    return cast(T, job.dry_run()) if job.spec.dry_run else public(job.run())
