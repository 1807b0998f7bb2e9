"""Opening the tokenizers that `eval` compares: with our encoder if it can, or else their own.

Other libraries are given whole documents, because we cannot know where their text may be cut.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ray_bpe.errors import ConfigError, FormatError, InputError
from ray_bpe.evaluation.usage import (
    AnyTokenizer,
    Encoded,
    LoadedTokenizer,
    OwnTokenizer,
    Vocabulary,
)
from ray_bpe.formats.dialects import are_alike
from ray_bpe.formats.found import Found
from ray_bpe.formats.reading import locate, read_model
from ray_bpe.formats.table import Features
from ray_bpe.formats.vocabulary import unspell
from ray_bpe.kernels.strings import Strings, offsets_of
from ray_bpe.logs import log, plural
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.storage.location import Location

_SENTENCEPIECE_NAME = re.compile(r".*\.(model(\.v\w+)?|spm)")
_PREFERRED_NAMES = {"model.json", "tokenizer.json"}
_SPACE_MARK = "▁"


class HuggingFaceTokenizer(NamedTuple):
    """Any `tokenizer.json`, without its template, padding, truncation and dropout."""

    name: str
    text: str

    def vocabulary(self) -> Vocabulary:
        tokenizer = self._load()
        ids = tokenizer.get_vocab()
        tokens = [b""] * (max(ids.values(), default=-1) + 1)
        added = tokenizer.get_added_tokens_decoder()
        is_byte_level = type(tokenizer.decoder).__name__ == "ByteLevel"
        for token, i in ids.items():
            tokens[i] = token.encode()
            if is_byte_level and i not in added:
                with suppress(FormatError):  # the decoder, too, leaves such a token as it is
                    tokens[i] = unspell(token)
        specials = {token.content: i for i, token in added.items() if token.special}
        model = msgspec.json.decode(self.text)["model"]
        unknown_id = model.get("unk_id", ids.get(model.get("unk_token")))
        kind = f"Hugging Face {type(tokenizer.model).__name__}"
        return Vocabulary(kind, tokens, specials, set(specials.values()), unknown_id)

    def start(self, cache_bytes: int) -> LoadedTokenizer:
        tokenizer = self._load()

        def encode(documents: Strings) -> Encoded:
            texts = [text.decode() for text in documents.to_list()]
            try:
                encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            except Exception as error:  # the library raises no narrower class
                raise InputError(f"{self.name} cannot encode the text: {error}") from None
            ids = [encoding.ids for encoding in encodings]
            decoded = tokenizer.decode_batch(ids, skip_special_tokens=False)
            normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
            return _encoded(texts, ids, decoded, normalize)

        return LoadedTokenizer(encode)

    def _load(self) -> Any:
        library = _library("tokenizers", self.name)
        try:
            tokenizer = library.Tokenizer.from_str(self.text)
        except Exception as error:  # the library raises no narrower class
            raise FormatError(f"Hugging Face cannot open {self.name}: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        return tokenizer


class SentencePieceTokenizer(NamedTuple):
    name: str
    data: bytes

    @staticmethod
    def at(location: Location) -> "SentencePieceTokenizer | None":
        """Find one in a file or a folder. Llama 3's ranks have such a name too, but are text."""
        files = location.children() if location.is_folder() else [location]
        if any(file.name in _PREFERRED_NAMES for file in files):
            return None
        named = [file for file in files if _SENTENCEPIECE_NAME.fullmatch(file.name)]
        if len(named) != 1 or not named[0].exists():
            return None
        data = named[0].read()
        # A model opens with its first piece: the tag of field 1, a length, and that tag again.
        is_model = data[:1] == data[2:3] == b"\n"
        return SentencePieceTokenizer(str(named[0]), data) if is_model else None

    def vocabulary(self) -> Vocabulary:
        processor = self._load()
        pieces = processor.id_to_piece(list(range(processor.get_piece_size())))
        specials = {piece: i for i, piece in enumerate(pieces) if processor.is_control(i)}
        tokens, unknown_id = list(map(str.encode, pieces)), processor.unk_id()
        special_ids = {*specials.values(), unknown_id}
        return Vocabulary("SentencePiece", tokens, specials, special_ids, unknown_id)

    def start(self, cache_bytes: int) -> LoadedTokenizer:
        processor = self._load()

        def encode(documents: Strings) -> Encoded:
            texts = [text.decode() for text in documents.to_list()]
            ids = processor.encode(texts, num_threads=1)
            return _encoded(texts, ids, list(map(processor.decode, ids)), processor.normalize)

        return LoadedTokenizer(encode)

    def _load(self) -> Any:
        library = _library("sentencepiece", self.name)
        try:
            return library.SentencePieceProcessor(model_proto=self.data)
        except RuntimeError as error:
            raise FormatError(f"SentencePiece cannot open {self.name}: {error}") from None


def _library(package: str, name: str) -> Any:
    try:
        return import_module(package)
    except ImportError:
        raise ConfigError(
            f"comparing with {name} needs the package {package}, on every node: "
            f"pip install '{package}<1'"
        ) from None


def _encoded(
    texts: list[str], ids: list[list[int]], decoded: list[str], normalize: Callable[[str], str]
) -> Encoded:
    changed = [(text, back) for text, back in zip(texts, decoded, strict=True) if text != back]
    # A normaliser may spell spaces as marks and put one first, both of which decoding undoes.
    normal = (normalize(text).replace(_SPACE_MARK, " ") for text, _ in changed)
    round_trips = all(
        back in (text, text.removeprefix(" "))
        for text, (_, back) in zip(normal, changed, strict=True)
    )
    offsets = offsets_of(np.array(list(map(len, ids)), np.int64))
    joined = np.fromiter(chain.from_iterable(ids), np.int32)
    return Encoded(joined, offsets, round_trips, bool(changed))


def open_tokenizers(
    locations: Sequence[Location], recipes: Sequence[Recipe], specials: Sequence[str] | None
) -> list[AnyTokenizer]:
    """The recipes are for the formats that store none: one for them all, or one for each."""
    found = list(map(_located, locations))
    own = {i: files for i, files in enumerate(found) if isinstance(files, Found)}
    bare = [i for i, files in own.items() if not files.stores(Features.PATTERN)]
    if len(recipes) not in (1, len(bare)):
        raise ConfigError(
            f"there are {len(recipes)} patterns for {plural(len(bare), 'tokenizer')} without one: "
            "give one for them all, or one for each in order"
        )
    tokenizers: list[AnyTokenizer] = []
    for i, (location, files) in enumerate(zip(locations, found, strict=True)):
        if i in bare:
            recipe = recipes[bare.index(i) % len(recipes)]
            tokenizers.append(OwnTokenizer(read_model(location, pattern=recipe, specials=specials)))
        elif isinstance(files, Found):
            tokenizers.append(_with_own_recipe(location, files, recipes))
        else:
            tokenizers.append(files)
    return tokenizers


def _located(location: Location) -> Found | SentencePieceTokenizer:
    """Of SentencePiece's models, only those that we cannot run go to its library."""
    if foreign := SentencePieceTokenizer.at(location):
        try:
            read_model(location)
        except FormatError:
            return foreign
    return locate(location, None)


def _with_own_recipe(location: Location, files: Found, recipes: Sequence[Recipe]) -> AnyTokenizer:
    try:
        model = read_model(location)
    except FormatError as refusal:
        if files.format != "huggingface":
            raise
        foreign = HuggingFaceTokenizer(str(files), files.text())
        try:
            kind = foreign.vocabulary().kind
        except (ConfigError, FormatError) as error:
            raise type(error)(f"{refusal}; {error}") from None
        log.info("%s is measured through its own library, as a %s.", files, kind)
        return foreign
    if len(recipes) == 1 and _differs(recipes[0], model.recipe):
        log.info("%s keeps its own recipe, %s.", location, model.recipe.description)
    return OwnTokenizer(model)


def _differs(given: Recipe, own: Recipe) -> bool:
    """What is not given makes no difference."""
    alike = len(given.steps) == len(own.steps) and all(map(are_alike, given.steps, own.steps))
    return bool(given.steps and not alike) or given.normalize not in (None, own.normalize)
