"""This module defines the functions that do what the commands do, and `ray_bpe.load`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ray_bpe.errors import ConfigError
from ray_bpe.evaluation import FEW_DOCUMENTS
from ray_bpe.logs import visible_log
from ray_bpe.settings.config import make_config, recipe_of
from ray_bpe.storage.location import Location, Url
from ray_bpe.tokenizer.tokenizer import Tokenizer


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
    from ray_bpe.jobs.train import run_training

    with visible_log():
        made = make_config(config, inputs=inputs, **settings)
        if texts is None:
            return Tokenizer(run_training(made))
        from ray_bpe.jobs.texts import train_on_texts

        return Tokenizer(train_on_texts(texts, made))


def count(
    inputs: Url | Sequence[Url] | None = None,
    *,
    texts: Any = None,
    config: Url | None = None,
    **settings: Any,
) -> None:
    """Store the counts of files or of `texts` in `output`, for `train(counts=output)`."""
    from ray_bpe.jobs.count import run_count
    from ray_bpe.jobs.texts import count_texts

    with visible_log():
        made = make_config(config, inputs=inputs, **settings)
        if texts is None:
            run_count(made)
        else:
            count_texts(texts, made)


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
    from ray_bpe.jobs.evaluate import Evaluation

    several = isinstance(tokenizers, Sequence) and not isinstance(tokenizers, str)
    listed: Any = tokenizers if several else [tokenizers]
    if not listed:
        raise ConfigError("there is no tokenizer to evaluate: give one or more")
    with visible_log(), contextlib.ExitStack() as stack:
        urls = [stack.enter_context(_stored(tokenizer)) for tokenizer in listed]
        evaluation = Evaluation(urls, make_config(config, inputs=inputs, **settings))
        report = _as_dict(evaluation.run(parallel, min_documents))
    for tokenizer, figures in zip(listed, report["tokenizers"], strict=True):
        if isinstance(tokenizer, Tokenizer):
            figures["name"] = repr(tokenizer)
    return report


def tokenize(
    tokenizer: Url,
    inputs: Url | Sequence[Url] | None = None,
    *,
    config: Url | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Write a corpus as token shards, as `ray-bpe tokenize` does, and return their manifest."""
    from ray_bpe.jobs.tokenize import run_tokenize

    if not isinstance(tokenizer, str | os.PathLike):
        raise ConfigError(
            "the manifest names the tokenizer, so it must be stored: give its URL, such as the "
            "output of train"
        )
    with visible_log():
        if settings.get("special_token_ids"):  # valid only beside the file that they complete
            settings["from_tokenizer"] = os.fspath(tokenizer)
        made = make_config(config, inputs=inputs, **settings)
        return _as_dict(run_tokenize(os.fspath(tokenizer), made))


def load(
    url: Url,
    *,
    pattern: str | Sequence[str] | None = None,
    normalize: str | None = None,
    special_tokens: Sequence[str] | Mapping[str, int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """Open a tokenizer's folder, or one of its files, at any fsspec URL.

    The three middle options are for formats that do not store them, such as `.tiktoken`. `pattern`
    is a preset or a regular expression, or a list of them as steps. `special_tokens` is a list in
    the order of their ids, or maps each to its id.
    """
    from ray_bpe.formats.reading import read_model

    steps = [pattern] if pattern and isinstance(pattern, str) else pattern or ()
    location, recipe = Location.of(url, storage_options), recipe_of(steps, None, normalize)
    if isinstance(special_tokens, Mapping):
        return Tokenizer(
            read_model(location, pattern=recipe, specials=(), special_ids=special_tokens)
        )
    return Tokenizer(read_model(location, pattern=recipe, specials=special_tokens))


def _as_dict(result: msgspec.Struct) -> dict[str, Any]:
    """The structs are not public. What their JSON holds is."""
    return msgspec.json.decode(msgspec.json.encode(result), type=dict[str, Any])


@contextlib.contextmanager
def _stored(tokenizer: Url | Tokenizer) -> Iterator[str]:
    """Yield a URL of a tokenizer, since jobs open theirs from storage."""
    if not isinstance(tokenizer, Tokenizer):
        yield os.fspath(tokenizer)
        return
    from ray_bpe.formats import native
    from ray_bpe.formats.export import Export

    with tempfile.TemporaryDirectory(prefix="ray_bpe-") as folder:
        file = Path(folder, native.FILE_NAME)
        file.write_bytes(native.render(Export(tokenizer._model))[native.FILE_NAME])
        yield str(file)
