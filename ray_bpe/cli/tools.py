"""The commands that run no job: `encode`, `decode`, `convert`, `resize` and `warm`."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from ray_bpe.cli.flags import flags, flags_of, options_of, storage_flag
from ray_bpe.errors import StorageError
from ray_bpe.formats.table import FORMATS, WRITABLE
from ray_bpe.logs import log, one_line, plural
from ray_bpe.settings.config import make_config
from ray_bpe.settings.fields import settings_of
from ray_bpe.settings.running import RunOptions
from ray_bpe.settings.vocabulary import EditOptions, RecipeOptions

if TYPE_CHECKING:
    from ray_bpe.storage.location import Location
    from ray_bpe.tokenizer.model import Model

_READ_BYTES = 1 << 20
_ARGUMENTS = [
    click.argument("tokenizer"),
    click.argument("file", default="-"),
    *flags_of(RecipeOptions),
    storage_flag("--storage-option storage_options", "TOKENIZER and FILE"),
]


@click.command()
@flags(*_ARGUMENTS)
@click.option("--specials-as-text", is_flag=True, help="Treat special tokens as plain text.")
@click.option("--add-special-tokens", is_flag=True, help="Apply the template, such as a BOS token.")
@click.option("--show", is_flag=True, help="Print a line for each pretoken, with its tokens.")
@flags(*flags_of(RunOptions, without=settings_of(RunOptions).keys() - {"worker_memory"}))
def encode(
    specials_as_text: bool,
    add_special_tokens: bool,
    show: bool,
    worker_memory: str | None,
    **arguments: Any,
) -> None:
    """Print the ids of FILE, or of standard input, separated by spaces."""
    from ray_bpe.formats import foreign
    from ray_bpe.runtime.memory import Allowance
    from ray_bpe.tokenizer.streaming import encoded

    bound = make_config(worker_memory=worker_memory).as_group(RunOptions).worker_memory
    model, texts = _open(**arguments)
    given = model, texts, specials_as_text, add_special_tokens, Allowance(bound)
    if show:
        from ray_bpe.evaluation.showing import shown

        is_coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        _print(shown(*given, is_coloured))
    elif isinstance(model, foreign.ForeignModel):
        _print(foreign.encoded(model, *given[1:]))
    else:
        _print(encoded(*given))


@click.command()
@flags(*_ARGUMENTS)
def decode(**arguments: Any) -> None:
    """Print the text of the ids in FILE, or in standard input."""
    from ray_bpe.formats import foreign
    from ray_bpe.tokenizer.streaming import decoded

    model, texts = _open(**arguments)
    if isinstance(model, foreign.ForeignModel):
        _print(foreign.decoded(model, texts))
    else:
        _print(decoded(model, texts))


@click.command()
@click.argument("source")
@click.argument("dest")
@click.option("--format", type=click.Choice(WRITABLE), required=True, help="The format to write.")
@click.option("--source-format", type=click.Choice(list(FORMATS)), help="[default: by file name]")
@flags(*flags_of(EditOptions, without=["from_tokenizer", "like"]))
@click.option("--overwrite", is_flag=True, help="Replace another tokenizer.")
def convert(
    source: str, dest: str, format: str, source_format: str | None, overwrite: bool, **given: Any
) -> None:
    """Write the tokenizer at SOURCE to DEST in another format, or with more tokens or a template.

    SOURCE is a folder or a file, at any URL. DEST is a folder, or for a format of one file, a name
    that ends in .json, .tiktoken, .model or .gob.
    """
    from ray_bpe.jobs.convert import convert
    from ray_bpe.storage.hub_names import tokenizer_at
    from ray_bpe.storage.location import Location

    options = options_of(EditOptions, given)
    places = tokenizer_at(source), Location.of(dest)
    for file in convert(*places, format, options, source_format, overwrite):
        click.echo(f"Wrote {one_line(str(file))}", err=True)


@click.command()
@click.argument("model")
@click.option("--tokenizer", required=True, metavar="NEW", help="A pruned or extended tokenizer.")
@click.option("--output", "-o", required=True, metavar="FOLDER", help="Where to write the model.")
@click.option("--overwrite", is_flag=True, help="Replace another model.")
@storage_flag("--storage-option storage_options", "all three")
def resize(model: str, **arguments: Any) -> None:
    """Rewrite the Hugging Face model at MODEL for another tokenizer.

    A kept token keeps its embeddings, and a new one starts from the mean of its old pieces.
    """
    from ray_bpe.api import resize

    resize(model, **arguments)


@click.command()
def warm() -> None:
    """Compile every kernel ahead of time, for all CPUs of this architecture.

    Run it when you build an image. The kernels go to the folder $RAY_BPE_CACHE, by default
    ~/.cache/ray_bpe/kernels, which may be read-only afterwards.
    """
    from ray_bpe.jit import ahead
    from ray_bpe.pretokenize.patterns import PRESETS
    from ray_bpe.pretokenize.pretokenizer import Pretokenizer
    from ray_bpe.pretokenize.recipe import Recipe

    folder, kernels, levels = ahead.warm()
    for preset in PRESETS.values():
        Pretokenizer(Recipe(preset.steps), ())
    log.info("%s holds %s for %s.", folder, plural(kernels, "kernel"), ", ".join(levels))


def _print(outputs: Iterable[bytes]) -> None:
    for output in outputs:
        try:
            click.echo(output, nl=False)
        except BrokenPipeError:
            raise  # the reader has had enough, and Click ends quietly
        except OSError as error:
            raise StorageError(f"cannot write the output ({error}): send it elsewhere") from None


def _open(
    tokenizer: str, file: str, storage_options: dict[str, Any], **given: Any
) -> tuple["Model", Iterator[str]]:
    from ray_bpe.formats.foreign import read_any
    from ray_bpe.storage.hub_names import tokenizer_at
    from ray_bpe.storage.location import Location
    from ray_bpe.tokenizer.streaming import texts_of

    model = read_any(tokenizer_at(tokenizer, storage_options), options_of(RecipeOptions, given))
    if file == "-":
        return model, texts_of(_reads(sys.stdin.buffer), "standard input")
    location = Location.of(file, storage_options)
    return model, texts_of(_file_reads(location), location)


def _file_reads(location: "Location") -> Iterator[bytes]:
    from ray_bpe.storage.drivers.gcs import is_stored_gzipped
    from ray_bpe.storage.streams import Stream

    info = location.info() or {}
    if info.get("type") == "other" and location.is_local:  # a pipe, such as /dev/stdin
        with location.retrying("read", lambda: Path(location.path).open("rb")) as pipe:
            yield from _reads(pipe)
    elif info.get("type") == "file" and info.get("size") and not is_stored_gzipped(info):
        with Stream(location, info["size"]) as stream:
            stream.expect([range(info["size"])])
            yield from _reads(stream)
    else:
        yield from _reads(io.BytesIO(location.read()))  # with no known size, it comes whole


def _reads(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_READ_BYTES), b"")
