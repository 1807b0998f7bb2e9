"""`ray-bpe inspect` and `diff`. They write nothing, and read any inputs in this process."""

from collections.abc import Iterator

from ray_bpe.corpus.sources import list_whole_sources
from ray_bpe.corpus.splits import Split, whole_files
from ray_bpe.corpus.totals import Batch, Totals, check_totals
from ray_bpe.errors import ConfigError
from ray_bpe.evaluation.differences import Differences, compare_texts
from ray_bpe.evaluation.inspecting import Summary
from ray_bpe.evaluation.origins import Origin, id_of
from ray_bpe.evaluation.pruning import MergeTree
from ray_bpe.evaluation.usage import OwnTokenizer
from ray_bpe.evaluation.worker import Meter
from ray_bpe.formats.reading import locate, read_given, read_model
from ray_bpe.formats.table import Features
from ray_bpe.runtime.memory import Allowance
from ray_bpe.settings.inputs import Source
from ray_bpe.settings.specs import EvalSpec
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Model


def inspect(spec: EvalSpec, token: str | None, id: int | None) -> Summary | Origin:
    if token is not None and id is not None:
        raise ConfigError("both TOKEN and --id are given: keep one")
    (model,) = _models(spec)
    if (id := id if token is None else id_of(model, token)) is None:
        if spec.inputs:
            raise ConfigError(
                "--input finds the lines of one token: name it, or use `ray-bpe eval`"
            )
        return Summary.of(model)
    if not (0 <= id < len(model.tokens) and model.tokens[id]):
        raise ConfigError(f"no token has the id {id}: the highest is {len(model.tokens) - 1}")
    origin = Origin.of(tree := MergeTree.of(model), id)
    if spec.inputs:
        if id in model.specials.values():
            raise ConfigError("a special token divides documents, and is in no line: drop --input")
        meter = Meter(OwnTokenizer(model), list(model.specials), Allowance(None))
        origin.find_lines(tree, meter, _batches(spec, meter))
    return origin


def diff(spec: EvalSpec) -> Differences:
    differences = Differences.of(*(models := _models(spec)))
    if spec.inputs:
        a, b = models
        meter = Meter(OwnTokenizer(a), sorted({*a.specials, *b.specials}), Allowance(None))
        differences.texts = compare_texts(a, b, _batches(spec, meter))
    return differences


def _models(spec: EvalSpec) -> list[Model]:
    """If only one of two stores no recipe, what is given is for that one."""
    places = [Location.of(url, spec.input_storage_options) for url in spec.tokenizers]
    bare = [at for at in places if not locate(at, None).stores(Features.PATTERN)] or places
    return [read_given(at, spec) if at in bare else read_model(at) for at in places]


def _batches(spec: EvalSpec, meter: Meter) -> Iterator[Batch]:
    ((source, files, reading),) = list_whole_sources(
        spec, [Source(name="default", paths=spec.inputs)], None
    )
    totals = Totals()
    for batch in meter.batches(Split(tuple(whole_files(files)), reading), totals):
        totals.bytes += batch.documents.total_bytes
        totals.documents += batch.documents.size - batch.continues
        yield batch
    check_totals(source.name, totals)
