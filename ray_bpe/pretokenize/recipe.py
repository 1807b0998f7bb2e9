"""A recipe is the data that says how text becomes pretokens."""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from ray_bpe.pretokenize.patterns import (
    VERSION_1_PRESETS,
    as_meant,
    preset_of,
    steps_of,
    usual_spellings,
)
from ray_bpe.pretokenize.syntax import V0, needs_v1
from ray_bpe.settings.sentencepiece import OF_COUNTING, OPTIONS, SentencePiece
from ray_bpe.settings.vocabulary import RecipeOptions


class Recipe(NamedTuple):
    """Text is normalised, and then each step divides every piece that the step before it left.

    A step is a regular expression. Its matches are pieces, and so is the text that it skips. With
    no step, all text between special tokens is one pretoken.

    With `sentencepiece`, its normaliser runs too, after which `▁` is spelled as a space. With
    `prefix_space`, text that lacks a leading space gets one before the steps: at the start of a
    document ("first"), or after each added token too ("always").
    """

    steps: tuple[str, ...] = ()
    normalize: Literal["nfc", "nfkc"] | None = None
    sentencepiece: SentencePiece | None = None
    prefix_space: Literal["first", "always"] | None = None
    # Only in the recipe of an encoder of pieces, and never stored. Byte 256 * a + b is 1 if the
    # byte a stands before b in some token. Without it, `sentencepiece` reads training's sentences.
    joins: bytes = b""

    @staticmethod
    def of_pattern(pattern: str | None) -> "Recipe":
        return Recipe(() if pattern is None else (pattern,))

    @staticmethod
    def given_in(options: RecipeOptions) -> "Recipe":
        """Return the recipe as far as it is given: it has no steps if none are."""
        names = (options.pattern,) if options.pattern else options.steps
        steps = tuple(step for name in names for step in steps_of(name))
        steps = (as_meant(options.regex),) if options.regex else steps
        return Recipe(
            steps, options.normalize, None, "always" if options.add_prefix_space else None
        )

    @staticmethod
    def from_version_1(pattern: str | None) -> "Recipe":
        """Return the recipe that pretokenizes as this pattern did in a file of version 1."""
        return Recipe.of_pattern(V0 + pattern if pattern and needs_v1(pattern) else pattern)

    @property
    def pattern(self) -> str | None:
        """The regular expression of a recipe that has exactly one step."""
        return self.steps[0] if len(self.steps) == 1 else None

    @property
    def identity(self) -> tuple[object, ...]:
        """The recipe as fingerprints hold it. Those that are stored know only two fields."""
        return self[:4] if self.sentencepiece or self.prefix_space else self[:2]

    @property
    def preset(self) -> str | None:
        """The name of the preset that has these steps, whatever the normaliser."""
        return preset_of(self.steps)

    @property
    def description(self) -> str:
        """A phrase for messages, such as `qwen2 after NFC` or `'[0-9]' then gpt2`."""
        names = (preset_of((step,)) or repr(step) for step in self.steps)
        steps = self.preset or " then ".join(names) or "no pattern"
        if self.sentencepiece:
            steps = f"SentencePiece's pieces within {steps}" if self.steps else "SentencePiece's"
        return f"{steps} after {self.normalize.upper()}" if self.normalize else steps

    @property
    def fits_version_1(self) -> bool:
        """Whether a file of version 1 that holds `version_1_pattern` means this recipe."""
        is_plain = self == Recipe(self.steps)
        return is_plain and len(self.steps) <= 1 and not needs_v1(self.pattern or "")

    @property
    def version_1_pattern(self) -> str | None:
        """The inverse of `from_version_1`, for a recipe that `fits_version_1`."""
        unmarked = (self.pattern or "").removeprefix(V0)
        return unmarked if needs_v1(unmarked) else self.pattern

    @property
    def version_1_preset(self) -> str | None:
        """`preset`, if files of version 1 know that name."""
        return self.preset if self.preset in VERSION_1_PRESETS else None

    def stored_steps(self) -> dict[str, Any]:
        """Describe the steps as stored counts record them. Unlike steps differ in `pattern` too."""
        if Recipe(self.steps).fits_version_1:
            return {"pattern": self.version_1_preset or self.version_1_pattern}
        steps = usual_spellings(self.steps)
        return {"pattern": self.preset or list(steps), "steps": list(steps)}

    def for_sentences(self) -> "Recipe":
        """Return the recipe that trains these pieces. Each sentence gets any leading space."""
        assert self.sentencepiece
        adds_one = self.sentencepiece.add_dummy_prefix or bool(self.prefix_space)
        options = msgspec.structs.replace(self.sentencepiece, add_dummy_prefix=adds_one)
        return Recipe((), self.normalize, options)

    def stored_pieces(self) -> dict[str, Any]:
        """Do as `stored_steps` does. The options under "sentencepiece" change no count."""
        options = self.sentencepiece
        assert options
        given = msgspec.json.decode(msgspec.json.encode(options))
        return {
            "pattern": "sentencepiece",
            **{key: getattr(options, key) for key in (*OF_COUNTING, "byte_fallback")},
            "character_map": hashlib.sha256(options.precompiled_charsmap).hexdigest()[:16],
            "sentencepiece": {k: given[k] for k in OPTIONS if k in given and k not in OF_COUNTING},
        }

    @staticmethod
    def of_counts(settings: Mapping[str, Any]) -> "Recipe":
        """The inverse of `stored_steps`, with the normaliser that such settings name.

        Of `stored_pieces` too, but without the map of characters.
        """
        if "sentencepiece" in settings:
            options = settings["sentencepiece"] | {key: settings[key] for key in OF_COUNTING}
            return Recipe((), settings.get("normalize"), msgspec.convert(options, SentencePiece))
        pattern = settings.get("pattern")
        if "steps" in settings:
            steps = tuple(settings["steps"])
        else:
            is_preset = pattern in VERSION_1_PRESETS
            steps = steps_of(str(pattern)) if is_preset else Recipe.from_version_1(pattern).steps
        return Recipe(steps, settings.get("normalize"), None, settings.get("prefix_space"))
