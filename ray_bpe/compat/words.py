"""ffbpe's `PreTokenizer` and `WordCounter`: word counts in memory, as the trainer takes them."""

import array
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ray_bpe.errors import ConfigError, InputError
from ray_bpe.kernels.arrow import string_array, strings_of
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.kernels.tally import Tally
from ray_bpe.limits import MAX_WEIGHTED_BYTES
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe

WordCounts = Mapping[str, int] | Iterable[tuple[str, int]]


class PreTokenizer:
    """Cuts out special tokens, `eot_token` among them, and splits the rest into words.

    `pat_str` is a preset's name or a regular expression, by default `gpt2`.
    """

    def __init__(
        self,
        special_tokens: Sequence[str],
        eot_token: str | None = None,
        pat_str: str | None = None,
    ) -> None:
        specials = listed_specials(special_tokens) + ([] if eot_token is None else [eot_token])
        self._pretokenizer = Pretokenizer(recipe_of(pat_str), specials)

    def get_words(self, text: str) -> dict[str, int]:
        counter = self.word_counter()
        counter.add_text(text)
        return counter.words()

    def word_counter(self) -> "WordCounter":
        return WordCounter(self)


class WordCounter:
    """Word counts in a native table. Threads may add to one; processes pickle and merge theirs."""

    def __init__(self, pretokenizer: PreTokenizer) -> None:
        self._pretokenizer = pretokenizer._pretokenizer
        self.clear()

    @property
    def len(self) -> int:
        """The number of distinct words."""
        return len(self._inventory)

    def __len__(self) -> int:
        return self.len

    def add_text(self, text: str) -> None:
        self.add_batch([text])

    def add_batch(self, texts: Iterable[str]) -> None:
        """No word spans two texts."""
        if isinstance(texts, str):
            raise TypeError("add_batch takes several texts: use add_text for one")
        self._count(Strings.of_texts(texts))

    def add_source(
        self,
        source: Iterable[str],
        *,
        max_records: int = 4096,
        max_bytes: int = 64 << 20,
        prefetch: int = 1,
    ) -> None:
        """Count texts by batches. With `prefetch`, one is counted while the next is read."""
        if isinstance(source, str):
            raise TypeError("add_source takes several texts: use add_text for one")
        if min(max_records, max_bytes) < 1 or prefetch not in (0, 1):
            raise ConfigError("give max_records and max_bytes of 1 or more, and prefetch 0 or 1")
        counting: list[Future[None]] = []
        with ThreadPoolExecutor(1, "ray_bpe-count") as thread:
            for batch in _batches(source, max_records, max_bytes):
                counting.append(thread.submit(self._count, batch))
                if len(counting) > prefetch:
                    counting.pop(0).result()
            for last in counting:
                last.result()

    def merge(self, other: "WordCounter") -> None:
        """Add the counts of `other`, which keeps them."""
        self._inventory.merge(other._inventory)

    def words(self) -> dict[str, int]:
        strings, counts = self._inventory.counts()
        return dict(zip(map(bytes.decode, strings.to_list()), counts.tolist(), strict=True))

    def clear(self) -> None:
        self._inventory = Inventory(self._pretokenizer.specials)

    def _count(self, texts: Strings) -> None:
        self._inventory.add_each_once(self._pretokenizer.pretokenize(texts))


class Inventory:
    """Every count is positive, no word is a special token, and no total can overflow.

    An addition that is refused changes nothing.
    """

    def __init__(self, specials: Sequence[bytes], distinct_words: Counts | None = None) -> None:
        self._specials = list(dict.fromkeys(specials))
        self._tally = Tally(self._specials)
        self._untallied: Counts | None = None  # distinct words need no table until more arrive
        self._weighted_bytes = 0
        self._lock = threading.Lock()  # the tally's kernel runs without the GIL
        if distinct_words is not None:
            self._add(distinct_words, distinct=True)

    def __len__(self) -> int:
        with self._lock:
            if self._untallied is not None:
                return self._untallied.strings.size
            return len(self._tally) - len(self._specials)

    def add_words(self, words: WordCounts) -> None:
        self._add(_counts_of(words), distinct=isinstance(words, Mapping))

    def add_each_once(self, words: Strings) -> None:
        with self._lock:
            self._reserve(words.total_bytes)
            self._whole_tally().add(words)

    def merge(self, other: "Inventory") -> None:
        self._add(other.counts(), distinct=True)

    def counts(self) -> Counts:
        """A snapshot, in order of first appearance."""
        with self._lock:
            return self._tally.counts() if self._untallied is None else self._untallied

    def _add(self, words: Counts, *, distinct: bool) -> None:
        keep = (words.counts > 0) & (words.strings.lengths() > 0)
        words = words.where(keep & ~_is_among(words.strings, self._specials))
        with self._lock:
            empty = self._weighted_bytes == 0
            self._reserve(words.weighted_bytes())
            if empty and distinct:
                self._untallied = words
            else:
                self._whole_tally().add(*words)

    def _whole_tally(self) -> Tally:
        if self._untallied is not None:
            self._tally.add(*self._untallied)
            self._untallied = None
        return self._tally

    def _reserve(self, weighted_bytes: int) -> None:
        if self._weighted_bytes + weighted_bytes > MAX_WEIGHTED_BYTES:
            raise _too_large()
        self._weighted_bytes += weighted_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return Inventory, (self._specials, self.counts())


def listed_specials(special_tokens: Sequence[str]) -> list[str]:
    if isinstance(special_tokens, str):
        raise TypeError(f"special_tokens is a list: write [{special_tokens!r}]")
    specials = list(special_tokens)
    if "" in specials:
        raise ConfigError("a special token is empty: remove it")
    return specials


def recipe_of(pat_str: str | None) -> Recipe:
    return Recipe(steps_of("gpt2" if pat_str is None else pat_str))


def _batches(texts: Iterable[str], max_records: int, max_bytes: int) -> Iterator[Strings]:
    """A batch ends with the text that fills it, so no text is ever cut."""
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text) if str.isascii(text) else len(text.encode(errors="replace"))
        if len(batch) == max_records or size >= max_bytes:
            yield Strings.of_texts(batch)
            batch, size = [], 0
    if batch:
        yield Strings.of_texts(batch)


def _counts_of(words: WordCounts) -> Counts:
    if isinstance(words, Mapping):
        texts, numbers = list(words), list(words.values())
    else:
        entries = list(words)
        if not set(map(len, entries)) <= {2}:
            raise TypeError("words are a mapping to counts, or pairs: write them like [('ab', 3)]")
        texts, numbers = [text for text, _ in entries], [count for _, count in entries]
    try:
        # NumPy would round 1.5 down, where `array` refuses it.
        counts = np.frombuffer(array.array("q", numbers), np.int64)
    except OverflowError:
        raise _too_large() from None
    if counts.min(initial=0) < 0:
        at = counts.argmin()
        raise InputError(f"the word {texts[at]!r} counts {counts[at]}: give counts of 0 or more")
    return Counts(_strings_of(texts), counts)


def _strings_of(texts: list[str]) -> Strings:
    """Arrow makes no object for each word, and so is several times faster than `of_texts`."""
    for kind in set(map(type, texts)):
        if not issubclass(kind, str):
            raise TypeError(f"a word is {kind.__name__}: give each as str")
    try:
        return strings_of(pa.array(texts, pa.large_string()))
    except UnicodeEncodeError as error:
        raise InputError(
            f"the word {error.object!r} has a lone surrogate, which UTF-8 cannot hold: remove it"
        ) from None


def _is_among(words: Strings, specials: list[bytes]) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(string_array(words), string_array(Strings.of(specials))))


def _too_large() -> InputError:
    return InputError("the counts times the words' lengths pass 64 bits: scale the counts down")
