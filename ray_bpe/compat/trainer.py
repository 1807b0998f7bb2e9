"""ffbpe's `BpeTrainer`, over a `Learner` and shards in this process."""

import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from ray_bpe.bpe.core.coordinator import Coordinator, RoundStats
from ray_bpe.bpe.core.history import Request, Rules
from ray_bpe.bpe.core.learner import Learner
from ray_bpe.bpe.core.shard import shards_of
from ray_bpe.compat.model import BpeModel, check_choice
from ray_bpe.compat.words import Inventory, WordCounter, WordCounts, listed_specials, recipe_of
from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.formats.ffbpe import FileFormat
from ray_bpe.kernels.strings import Strings
from ray_bpe.limits import usable_cpus
from ray_bpe.runtime.threads import LocalGroup
from ray_bpe.settings.vocabulary import InitialAlphabet, TieBreak, Unit
from ray_bpe.storage.location import Url
from ray_bpe.tokenizer.model import Merge, Model, byte_tokens
from ray_bpe.tokenizer.words import Merges

_PARALLEL_FROM_WORDS = 1 << 16
_FINALIZED = "byte fallback has finalized this trainer: make a new one to train further"
_RUINED = "byte fallback failed and left this trainer incomplete: make a new one"


@dataclass
class _WindowStats:
    """ffbpe's names, measured on the rounds. docs/library.md defines each."""

    hydration_scans: int = 0
    hydrated_word_entries: int = 0
    batch_prunes: int = 0
    prune_evictions: int = 0
    peak_resident_pairs: int = 0
    resident_pairs: int = 0
    occurrence_capacity: int = 0

    def add(self, stats: RoundStats, words: int) -> None:
        self.hydration_scans += stats.extractions
        self.hydrated_word_entries += stats.extractions * words
        self.batch_prunes += self.resident_pairs > 0
        self.prune_evictions += self.resident_pairs
        self.peak_resident_pairs = max(self.peak_resident_pairs, stats.hot_pairs)
        self.resident_pairs, self.occurrence_capacity = stats.hot_pairs, stats.window_symbols


class BpeTrainer:
    """Learns a vocabulary from word counts in memory. Use it from one thread at a time.

    Ids go to the special tokens, then to the 256 bytes, then to tokens as they are learned.
    """

    def __init__(
        self,
        special_tokens: Sequence[str],
        *,
        unit: Unit = "byte",
        initial_alphabet: InitialAlphabet | None = None,
        tie_break: TieBreak | None = None,
        parallel_merge_min_occurs_in: int | None = None,
        hot_pair_window_size: int | None = None,
        bigram_cutoff_freq: int | None = None,
    ) -> None:
        alphabet = "raw" if initial_alphabet is None else initial_alphabet
        tie_break = "smallest_pair_id" if tie_break is None else tie_break
        check_choice("unit", unit, Unit)
        check_choice("initial_alphabet", alphabet, InitialAlphabet)
        check_choice("tie_break", tie_break, TieBreak)
        window_size = _at_least(1, "hot_pair_window_size", hot_pair_window_size)
        self._rules = Rules(tie_break, window_size=window_size)
        self._cutoff = _at_least(1, "bigram_cutoff_freq", bigram_cutoff_freq)
        parallel = _at_least(0, "parallel_merge_min_occurs_in", parallel_merge_min_occurs_in)
        self._parallel_from = _PARALLEL_FROM_WORDS if parallel is None else parallel

        specials = listed_specials(special_tokens)
        self._specials = Strings.of_texts(specials).to_list()
        tokens = (*self._specials, *byte_tokens(alphabet))
        ids = {special: i for i, special in enumerate(specials)}
        self._base = Model(tokens, (), ids, recipe_of(None), unit)  # before the present inventory
        self._inventory = Inventory(self._specials)
        self._learner: Learner | None = None  # what the present inventory adds to the base
        self._stats = _WindowStats()
        self._initialized = False
        self._closed_because: str | None = None

    @property
    def vocab_size(self) -> int:
        return len(self._tokens)

    @property
    def vocab(self) -> dict[bytes, int]:
        return {token: i for i, token in enumerate(self._tokens)}

    @property
    def unit(self) -> Unit:
        return self._base.unit

    @property
    def last_merge_freq(self) -> int | None:
        merges = self._new_merges or self._base.merges
        return merges[-1].count if merges else None

    @property
    def hot_pair_window_stats(self) -> dict[str, int] | None:
        return None if self._rules.window_size is None else asdict(self._stats)

    def add_words(self, words: WordCounts) -> None:
        """Add to the inventory, or replace it if it has been trained on. Nothing is split."""
        trained_on = self.vocab_size > len(self._base.tokens)
        inventory = Inventory(self._specials) if trained_on else self._inventory
        inventory.add_words(words)
        self._use(inventory)

    def add_word_counter(self, counter: WordCounter) -> None:
        """Replace the inventory, and empty the counter."""
        if not isinstance(counter, WordCounter):
            raise TypeError("add_word_counter takes a WordCounter: use add_words for a mapping")
        self._use(Inventory(self._specials, counter._inventory.counts()))
        counter.clear()

    def init_training(self) -> None:
        """Prepare the inventory for `step`. The other ways to train do this themselves."""
        self._prepared()

    def train(self, vocab_size: int) -> None:
        """Grow to `vocab_size`, or until nothing is left or a pair below the cutoff wins."""
        if operator.index(vocab_size) < self.vocab_size:
            raise ConfigError(self._cannot_shrink(vocab_size))
        self._require_open()
        if vocab_size > self.vocab_size:
            self._grow(vocab_size, self._cutoff)

    def step(self) -> int:
        """Add one token, whatever the cutoff, and return the new size."""
        self._require_open()
        if not self._initialized:
            raise RuntimeError("training has not begun: call init_training or train before step")
        size = self.vocab_size + 1
        self._grow(size, None)
        if self.vocab_size < size:
            raise RuntimeError("no pair is left to merge: stop here, or add other words")
        return size

    def train_with_bbpe_fallback(
        self, vocab_size: int, *, primary_vocab_ratio: float = 0.9
    ) -> None:
        """Train as usual for that share of the new tokens. The rest may also go to the bytes of
        characters that have no token by then. Unless the share is 1, no training can follow.
        """
        if self.unit != "unicode":
            raise ConfigError(
                "byte fallback is for characters: make the trainer with unit='unicode'"
            )
        if not 0 <= primary_vocab_ratio <= 1:
            raise ConfigError(f"primary_vocab_ratio is {primary_vocab_ratio}: give 0 to 1")
        self._require_open()
        untrained = self.vocab_size == len(self._specials) + 256
        if operator.index(vocab_size) <= self.vocab_size and untrained:
            return
        if primary_vocab_ratio == 1:
            if vocab_size < self.vocab_size:
                raise RuntimeError(self._cannot_shrink(vocab_size))
            self.train(vocab_size)
        elif untrained:
            self._train_with_fallback(vocab_size, primary_vocab_ratio)
        else:
            raise RuntimeError("byte fallback needs an untrained vocabulary: make a new trainer")

    def validate_model(self) -> BpeModel:
        """A snapshot that encodes, decodes and saves."""
        if self._closed_because == _RUINED:
            raise FormatError(_RUINED)
        if problem := self._duplicate():
            raise FormatError(problem)
        last = self.last_merge_freq
        if last is not None and last < (self._cutoff or 1):
            raise FormatError(
                f"the last merge counts {last}, below bigram_cutoff_freq {self._cutoff}: use "
                "train, which stops at the cutoff, rather than step"
            )
        return BpeModel(self._model())

    def save(self, name: str, *, outdir: Url = ".", format: FileFormat | None = None) -> None:
        self.validate_model().save(name, outdir=outdir, format=format)

    def save_files(
        self, vocab_path: Url, merges_path: Url, *, format: FileFormat | None = None
    ) -> None:
        self.validate_model().save_files(vocab_path, merges_path, format=format)

    @property
    def _tokens(self) -> Sequence[bytes]:
        return self._learner.tokens if self._learner else self._base.tokens

    @property
    def _new_merges(self) -> Sequence[Merge]:
        return self._learner.merges if self._learner else []

    def _model(self) -> Model:
        merges = (*self._base.merges, *self._new_merges)
        return replace(self._base, tokens=tuple(self._tokens), merges=merges)

    def _use(self, inventory: Inventory) -> None:
        self._base, self._inventory, self._learner = self._model(), inventory, None

    def _prepared(self) -> Learner:
        if self._learner is None:
            counts, stats = self._inventory.counts(), self._stats
            parallel = counts.strings.size >= self._parallel_from
            shards = shards_of(counts, usable_cpus() if parallel else 1)
            coordinator = Coordinator(LocalGroup(shards))

            def next_merges(request: Request) -> Merges:
                merges, measured, _ = coordinator.round(request)
                stats.add(measured, counts.strings.size)
                return merges

            characters = {}
            if self.unit == "unicode":
                code_points, totals = coordinator.character_counts()
                characters = dict(zip(code_points.tolist(), totals.tolist(), strict=True))
            # A new inventory starts unmerged, so the learner is not told of earlier merges.
            base = replace(self._base, merges=())
            self._learner = Learner(base, next_merges, self._rules, characters)
        self._initialized = True
        return self._learner

    def _grow(self, size: int, cutoff: int | None) -> None:
        # Looking as far ahead as we have come makes any series of calls a few rounds in all.
        self._prepared().grow(size, cutoff or 1, lookahead=self.vocab_size)

    def _train_with_fallback(self, size: int, ratio: float) -> None:
        learner = self._prepared()
        self._closed_because = _RUINED  # until the end, so that an interrupt counts as a failure
        primary_size = learner.primary_size(size, ratio)
        self._grow(primary_size, self._cutoff)
        if self.vocab_size < primary_size and self._cutoff is None:
            raise RuntimeError(
                f"the words give only {self.vocab_size} tokens of the {primary_size} that come "
                "before byte fallback: make a new trainer, and lower the size or the ratio"
            )
        if learner.finish_with_fallback(size, self._cutoff or 1) and (problem := self._duplicate()):
            raise RuntimeError(problem)
        self._closed_because = _FINALIZED

    def _duplicate(self) -> str | None:
        ids = self.vocab
        for i, token in enumerate(self._tokens):
            if ids[token] != i:
                return (
                    f"duplicate token {token!r}, with ids {i} and {ids[token]}: train once, with "
                    "distinct special tokens that no word contains"
                )
        return None

    def _require_open(self) -> None:
        if self._closed_because:
            raise RuntimeError(self._closed_because)

    def _cannot_shrink(self, size: int) -> str:
        return f"the vocabulary has {self.vocab_size} tokens, over {size}: ask for at least that"


def _at_least(least: int, option: str, value: int | None) -> int | None:
    if value is not None and operator.index(value) < least:
        raise ConfigError(f"{option} is {value}: give {least} or more, or None")
    return None if value is None else int(value)
