"""The functions that do what the commands do, and `ray_bpe.load`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ray_bpe.errors import ConfigError
from ray_bpe.logs import visible_log
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.config import make_config, make_spec
from ray_bpe.settings.specs import FEW_DOCUMENTS, CountSpec, EvalSpec, TokenizeSpec, TrainSpec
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
    from ray_bpe.jobs.texts import TrainOnTexts
    from ray_bpe.jobs.train import Train

    with visible_log():
        spec = make_spec(TrainSpec, config, inputs=inputs, **settings)
        return Tokenizer((Train(spec) if texts is None else TrainOnTexts(spec, texts)).run())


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
        (Count(spec) if texts is None else CountTexts(spec, texts)).run()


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
    named = [each if isinstance(each, Tokenizer) else os.fspath(each) for each in listed]
    # An argument that is left at its default gives way to the config file.
    settings |= {"parallel": parallel} if parallel else {}
    settings |= {"rare_documents": min_documents} if min_documents != FEW_DOCUMENTS else {}
    with visible_log():
        spec = make_spec(EvalSpec, config, inputs=inputs, **settings)
        return _as_dict(Evaluate(spec, named).run())


def tokenize(
    tokenizer: Url,
    inputs: Url | Sequence[Url] | None = None,
    *,
    config: Url | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Write a corpus as token shards, as `ray-bpe tokenize` does, and return their manifest."""
    from ray_bpe.jobs.tokenize import Tokenize

    if not isinstance(tokenizer, str | os.PathLike):
        raise ConfigError(
            "the manifest names the tokenizer, so it must be stored: give its URL, such as the "
            "output of train"
        )
    with visible_log():
        spec = make_spec(TokenizeSpec, config, tokenizer=tokenizer, inputs=inputs, **settings)
        return _as_dict(Tokenize(spec).run())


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

    recipe = Recipe.given_in(make_config(steps=pattern or None, normalize=normalize))
    location = Location.of(url, storage_options)
    ids = special_tokens if isinstance(special_tokens, Mapping) else None
    specials = () if isinstance(special_tokens, Mapping) else special_tokens
    return Tokenizer(read_model(location, pattern=recipe, specials=specials, special_ids=ids))


def _as_dict(result: msgspec.Struct) -> dict[str, Any]:
    """The structs are not public. What their JSON holds is."""
    return msgspec.json.decode(msgspec.json.encode(result), type=dict[str, Any])
