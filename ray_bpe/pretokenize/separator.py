"""Turns documents into pieces: the added tokens, and the normalised text between them.

The order is Hugging Face's. It finds the tokens that are not `normalized` in the raw text, then
normalises the rest, and then finds the `normalized` tokens in that. SentencePiece's user-defined
symbols are such tokens too, but its normaliser leaves them as they are.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from ray_bpe.errors import ConfigError
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.piece_rules import BOUNDARY
from ray_bpe.pretokenize.pieces import AddedToken, Pieces, token_of
from ray_bpe.pretokenize.prefix import with_prefix_spaces
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.pretokenize.specials import TokenFinder

# Up to this many characters, a regex costs less than the calls that it may spare.
_SHORT_TEXT = 1000
_BOUNDARY = AddedToken(chr(BOUNDARY))


class Separator:
    """Does all that happens to text before a recipe's steps see it. Threads may share it.

    Text can spell a token without having matched it: a `single_word` token within a word, or
    `＜s＞` once NFKC has made it `<s>`. Such a lookalike is ordinary text.

    - `specials` has the spellings of the tokens, special or not, that can have no lookalike. A
      counter ignores these, and `Pieces.text_only` takes out the others.
    - `has_lookalikes` says whether there are others. An encoder then needs `Pieces.tokens_among`.
    - `adds_spaces` says whether the start or end of a text may be treated unlike its middle.
    - `changes_text` says whether the pieces may differ from the documents.
    """

    def __init__(
        self, recipe: Recipe, tokens: Sequence[str | AddedToken], reserved: Sequence[bytes] = ()
    ) -> None:
        """In the sentences that train pieces, each `reserved` spelling becomes one BOUNDARY."""
        self.tokens = tuple(map(AddedToken.of, tokens))
        contents = Strings.of_texts(token.content for token in self.tokens).to_list()
        if not all(contents):
            raise ConfigError("a special token is empty: remove it")
        self._form, self.normalizer = recipe.normalize, None
        if self._form:
            from ray_bpe.pretokenize.normalizer import Normalizer  # its kernel compiles if imported

            self.normalizer = Normalizer(self._form)
        self._recipe, self._prefix_space = recipe, recipe.prefix_space
        self.adds_spaces = bool(recipe.prefix_space or recipe.sentencepiece)
        self._spacing, self._keeps_symbols = None, False
        if options := recipe.sentencepiece:
            from ray_bpe.pretokenize.spacing import Spacing

            self._keeps_symbols = options.library == "sentencepiece"
            symbols = [t.content for t in self.tokens if t.normalized and self._keeps_symbols]
            self._spacing = Spacing(options, symbols, trains=not recipe.joins)
        self._reserved = TokenFinder((_BOUNDARY,), dict.fromkeys(reserved, 0)) if reserved else None
        raw, normal = self._spellings(normalized=False), self._spellings(normalized=True)
        self.raw = TokenFinder(self.tokens, raw)
        self.normal = TokenFinder(self.tokens, normal) if normal else None
        # A refused `single_word` match can hide any other token.
        hides = any(token.single_word for token in self.tokens)
        self.specials = [
            content
            for content, token in zip(contents, self.tokens, strict=True)
            if not (hides or self._normalizing_may_spell(token))
        ]
        self.has_lookalikes = len(self.specials) < len(self.tokens)
        strips = any(token.lstrip or token.rstrip for token in self.tokens)
        self.changes_text = bool(self._form) or strips or self.adds_spaces
        prefixes = sorted({re.escape(spelling.decode()[:2]) for spelling in (*raw, *normal)})
        self._prefix = re.compile("|".join(prefixes) or r"\A(?!)")
        self._initials = {spelling.decode()[0] for spelling in (*raw, *normal)}

    def separate(self, documents: Strings, continues: bool = False) -> Pieces:
        """Only text that changes is copied: otherwise the pieces lie in the documents' buffer.

        With `continues`, the first document is the rest of one that was cut.
        """
        continues = continues and documents.size > 0 and documents.offsets[1] > documents.offsets[0]
        pieces = self.raw.separate(documents)
        if self.normalizer:
            pieces = self.normalizer.normalize(pieces)
        if self._spacing:
            pieces = self._spacing.apply(pieces, continues)
        if self._reserved:
            found = self._reserved.separate(pieces.strings)
            pieces = pieces.with_strings(Strings(found.strings.data, found.documents))
        if self.normal:
            pieces = self.normal.separate_further(pieces)
        if self._prefix_space:
            pieces = with_prefix_spaces(pieces, self._prefix_space, continues)
        return pieces

    def without_dummy_spaces(self) -> "Separator | None":
        """For pieces, return one that changes text only in the ways that decoding cannot undo."""
        if not (options := self._recipe.sentencepiece):
            return None
        options = msgspec.structs.replace(options, add_dummy_prefix=False)
        return Separator(self._recipe._replace(sentencepiece=options, prefix_space=None), ())

    def leaves_whole(self, text: str) -> bool:
        """Say quickly whether `separate` is sure to give this document as it is, in one piece."""
        if not text or self.adds_spaces or (self._form and not text.isascii()):
            return False
        if len(text) <= _SHORT_TEXT:
            return not self._prefix.search(text)
        return not any(initial in text for initial in self._initials)

    def stored_settings(self) -> dict[str, Any]:
        """A key beyond the first is present only when it matters, so older counts still match."""
        plain = (token.content for token in self.tokens if token.is_plain_special)
        settings: dict[str, Any] = {"special_tokens": sorted(plain)}
        if others := sorted(token for token in self.tokens if not token.is_plain_special):
            settings["added_tokens"] = [token._asdict() for token in others]
        if any(token.single_word for token in others):
            settings["word_characters"] = hashlib.sha256(self.raw.classes.data).hexdigest()[:16]
        if normalizer := self.normalizer:
            settings |= {"normalize": self._form, "normalize_unicode": normalizer.unicode_version}
        if self._prefix_space:
            settings["prefix_space"] = self._prefix_space
        return settings

    def _spellings(self, normalized: bool) -> dict[bytes, int]:
        """Of tokens that are spelled alike, the first special one wins, or else the first."""
        spellings: dict[bytes, int] = {}
        for i, token in sorted(enumerate(self.tokens), key=lambda item: not item[1].special):
            if token.normalized == normalized:
                spelling = self._normal_spelling(token) if normalized else token.content.encode()
                spellings.setdefault(spelling, i)
        spellings.pop(b"", None)
        return spellings

    def _normal_spelling(self, token: AddedToken) -> bytes:
        if self._keeps_symbols:
            return token_of(token.content)
        text = self.normalizer.normalize_text(token.content) if self.normalizer else token.content
        if not self._spacing:
            return text.encode()
        return self._spacing.apply(Pieces.of_text(text), False).strings.joined().tobytes()

    def _normalizing_may_spell(self, token: AddedToken) -> bool:
        if not self.normalizer or token.normalized:
            return False
        return not self.normalizer.products.isdisjoint(token.content)
