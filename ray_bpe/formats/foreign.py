"""Tokenizers that we cannot run, such as Unigram and WordPiece, through their own libraries.

Those get whole documents, because we cannot know where their text may be cut.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import chain, groupby, pairwise
from typing import Any, NoReturn

import msgspec
import numpy as np

from ray_bpe.errors import ConfigError, FormatError, InputError
from ray_bpe.formats.found import ONLY_BY_LIBRARY, Found
from ray_bpe.formats.huggingface_config import read_config
from ray_bpe.formats.reading import locate, read_given
from ray_bpe.formats.vocabulary import unspell
from ray_bpe.kernels.strings import Strings, offsets_of
from ray_bpe.logs import log
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.runtime.host import stop_if_cancelled
from ray_bpe.runtime.memory import Allowance
from ray_bpe.settings.vocabulary import RecipeOptions
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Conventions, Model
from ray_bpe.tokenizer.packed import packed
from ray_bpe.tokenizer.streaming import ids_of
from ray_bpe.tokenizer.tokenizer import checked_ids
from ray_bpe.tokenizer.words import Words

SPACE_MARK = "▁"
# These libraries take about 200 bytes of memory for each byte of a text.
_DOCUMENTS_A_BOUND, _LEAST_DOCUMENT_LIMIT, MAX_DOCUMENT_BYTES = 200, 1 << 20, 16 << 20
_BYTES_AT_A_TIME = 128 << 10
_DIVIDE = "name what divides its documents with --separator, or use smaller files"

Row = tuple[bytes | None, list[int]]  # a word, or None for a token of the template, and its ids


@dataclass(frozen=True, kw_only=True)
class ForeignModel(Model):
    """It has the names and roles of its tokens, but no merges and no recipe: `start` runs it."""

    library: type["Library"]
    name: str
    kind: str
    data: bytes = field(repr=False)

    def start(self, match_specials: bool = True) -> "Library":
        return self.library(self.name, self.data, match_specials)

    def missing_bytes(self) -> list[bytes]:
        return []

    def ordinary_tokens(self) -> NoReturn:
        raise TypeError(f"only its library can encode with {self.name}")


class Library:
    """One tokenizer, loaded in its library."""

    finds_specials: bool  # whether it can match their spellings in a text

    def __init__(self, name: str, data: bytes, match_specials: bool) -> None:
        self._name, self._data = name, data

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        raise NotImplementedError

    def decode(self, ids: list[int]) -> str:
        raise NotImplementedError

    def normalize(self, text: str) -> str:
        raise NotImplementedError

    def words(self, text: str, add_special_tokens: bool) -> Iterator[Row]:
        raise NotImplementedError

    def model(self) -> ForeignModel:
        raise NotImplementedError

    def encode_each(self, texts: Strings) -> Words:
        groups = (texts.offsets[:-1] - texts.offsets[0]) // _BYTES_AT_A_TIME
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), texts.size]
        runs, lengths = [], list[int]()
        for first, end in pairwise(edges):
            stop_if_cancelled()
            ids = self.encode([text.decode() for text in texts.between(first, end).to_list()])
            runs.append(np.fromiter(chain.from_iterable(ids), np.int32))
            lengths += map(len, ids)
        return Words(np.concatenate(runs), offsets_of(np.array(lengths, np.int64)))

    def _package(self, package: str) -> Any:
        try:
            return import_module(package)
        except ImportError:
            raise ConfigError(
                f"{self._name} needs the package {package}, on every node: "
                f"pip install '{package}<1'"
            ) from None

    def _model(
        self, kind: str, tokens: Sequence[bytes], specials: dict[str, int], **more: Any
    ) -> ForeignModel:
        own: dict[str, Any] = {"library": type(self), "name": self._name, "data": self._data}
        return ForeignModel(tuple(tokens), (), specials, Recipe(), kind=kind, **own, **more)


class HuggingFace(Library):
    """Any `tokenizer.json`, without its padding, truncation and dropout."""

    finds_specials = True

    def __init__(self, name: str, data: bytes, match_specials: bool) -> None:
        super().__init__(name, data, match_specials)
        package, data = self._package("tokenizers"), data if match_specials else _unspelled(data)
        try:
            self._tokenizer = tokenizer = package.Tokenizer.from_buffer(data)
        except Exception as error:  # the library raises no narrower class
            raise FormatError(f"Hugging Face cannot open {name}: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = not match_specials
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        encodings = self._run(self._tokenizer.encode_batch_fast, texts, add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def normalize(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    def words(self, text: str, add_special_tokens: bool) -> Iterator[Row]:
        found = self._run(self._tokenizer.encode, text, add_special_tokens)
        tokens = zip(found.word_ids, found.ids, found.offsets, strict=True)
        for word, group in groupby(tokens, lambda token: token[0]):
            _, ids, spans = zip(*group, strict=True)
            yield None if word is None else text[spans[0][0] : spans[-1][1]].encode(), list(ids)

    def model(self) -> ForeignModel:
        tokenizer = self._tokenizer
        ids, entries = tokenizer.get_vocab(), tokenizer.get_added_tokens_decoder()
        tokens = [b""] * (max(ids.values(), default=-1) + 1)
        is_byte_level = type(tokenizer.decoder).__name__ == "ByteLevel"
        for token, i in ids.items():
            tokens[i] = token.encode()
            if is_byte_level and i not in entries:
                with suppress(FormatError):  # the decoder, too, leaves such a token as it is
                    tokens[i] = unspell(token)
        specials, added = (
            {entry.content: i for i, entry in sorted(entries.items()) if entry.special == special}
            for special in (True, False)
        )
        stored = msgspec.json.decode(self._data)["model"]
        unknown_id = stored.get("unk_id", ids.get(stored.get("unk_token")))
        kind = f"Hugging Face {type(tokenizer.model).__name__}"
        return self._model(kind, tokens, specials, added=added, unknown_id=unknown_id)

    def _run(self, encode: Any, given: object, add_special_tokens: bool) -> Any:
        try:
            return encode(given, add_special_tokens=add_special_tokens)
        except Exception as error:  # the library raises no narrower class
            raise InputError(f"{self._name} cannot encode the text: {error}") from None


def _unspelled(data: bytes) -> bytes:
    """A Unigram model finds the special tokens among its pieces, whatever the library is told."""
    document = msgspec.json.decode(data)
    if not isinstance(pieces := document["model"]["vocab"], list):
        return data
    entries = document.get("added_tokens", [])
    names = {entry["content"] for entry in entries if entry["special"]} & dict(pieces).keys()
    document["model"]["vocab"] = [("" if text in names else text, score) for text, score in pieces]
    document["added_tokens"] = [entry for entry in entries if entry["content"] not in names]
    return msgspec.json.encode(document)


class SentencePiece(Library):
    finds_specials = False

    def __init__(self, name: str, data: bytes, match_specials: bool) -> None:
        super().__init__(name, data, match_specials)
        package = self._package("sentencepiece")
        try:
            self._processor = package.SentencePieceProcessor(model_proto=data)
        except RuntimeError as error:
            raise FormatError(f"SentencePiece cannot open {name}: {error}") from None

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        return list(self._processor.encode(texts, num_threads=1))

    def decode(self, ids: list[int]) -> str:
        return str(self._processor.decode(ids))

    def normalize(self, text: str) -> str:
        return str(self._processor.normalize(text))

    def words(self, text: str, add_special_tokens: bool) -> Iterator[Row]:
        pieces, (ids,) = self._processor.encode(text, out_type=str), self.encode([text])
        starts = [i for i, piece in enumerate(pieces) if not i or piece.startswith(SPACE_MARK)]
        for first, end in pairwise([*starts, len(ids)]):
            yield "".join(pieces[first:end]).replace(SPACE_MARK, " ").encode(), ids[first:end]

    def model(self) -> ForeignModel:
        processor = self._processor
        pieces = processor.id_to_piece(list(range(processor.get_piece_size())))
        specials = {piece: i for i, piece in enumerate(pieces) if processor.is_control(i)}
        ids = {"bos": processor.bos_id(), "eos": processor.eos_id(), "pad": processor.pad_id()}
        conventions = Conventions({f"{r}_token": pieces[i] for r, i in ids.items() if i >= 0})
        more = {"unknown_id": processor.unk_id(), "conventions": conventions}
        return self._model("SentencePiece", list(map(str.encode, pieces)), specials, **more)


def read_any(location: Location, given: RecipeOptions) -> Model:
    """Do as `read_given` does, or else leave the tokenizer to its own library."""
    try:
        return read_given(location, given)
    except FormatError as refusal:
        model = read_foreign(locate(location, None), refusal)
    if Recipe.given_in(given) != Recipe():
        raise ConfigError(
            f"{model.name} has its own recipe: leave out --pattern, --regex, --step, --normalize "
            "and --add-prefix-space"
        )
    for text, i in (dict.fromkeys(given.special_tokens or ()) | given.ids_of_specials).items():
        if text not in model.specials or i not in (None, model.specials[text]):
            raise ConfigError(
                f"{model.name} is run by its own library, so {text!r} cannot be added: leave it "
                "out, or give it as --separator if it only divides documents"
            )
    return model


def read_foreign(found: Found, refusal: FormatError) -> ForeignModel:
    """Open a file that our own reader has refused, unless it is damaged or has no library."""
    from ray_bpe.formats.sentencepiece import is_foreign  # which loads protobuf

    library: type[Library]
    if found.format == "huggingface":
        library, data = HuggingFace, found.text().encode()
    elif found.format == "sentencepiece" and is_foreign(data := found.file.read()):
        library = SentencePiece
    else:
        raise refusal
    try:
        model = library(str(found), data, True).model()
    except (ConfigError, FormatError) as error:
        raise type(error)(f"{str(refusal).removesuffix(f': {ONLY_BY_LIBRARY}')}; {error}") from None
    log.info("%s is run by its own library, as a %s model.", found, model.kind)
    if found.file.name == "tokenizer.json":
        roles = read_config(found.file).conventions.roles.items()
        conventions = Conventions({role: text for role, text in roles if text in model.named})
        return replace(model, conventions=conventions)
    return model


def check_document(size: int, allowance: Allowance, source: object, remedy: str = _DIVIDE) -> None:
    limit = allowance.share(_DOCUMENTS_A_BOUND, _LEAST_DOCUMENT_LIMIT, MAX_DOCUMENT_BYTES)
    if size > limit:
        raise InputError(
            f"{source} has a document of over {limit / 2**20:.3g} MiB, and this tokenizer's "
            f"library needs whole documents: {remedy}"
            f"{', or raise --worker-memory' * (limit < MAX_DOCUMENT_BYTES)}"
        )


def encoded(
    model: ForeignModel,
    texts: Iterable[str],
    specials_as_text: bool,
    add_special_tokens: bool,
    allowance: Allowance,
) -> Iterator[bytes]:
    """Do as `streaming.encoded` does."""
    text = whole_text(texts, allowance)
    (ids,) = model.start(not specials_as_text).encode([text], add_special_tokens)
    yield f"{' '.join(map(str, ids))}\n".encode()


def decoded(model: ForeignModel, texts: Iterable[str]) -> Iterator[bytes]:
    """Do as `streaming.decoded` does."""
    ids = checked_ids(np.concatenate([*ids_of(texts)]), packed(model.tokens))
    yield model.start().decode(ids.tolist()).encode()


def whole_text(texts: Iterable[str], allowance: Allowance) -> str:
    data = bytearray()
    for text in texts:
        data += text.encode()
        check_document(len(data), allowance, "the text", "use `ray-bpe tokenize --separator`")
    return data.decode()
