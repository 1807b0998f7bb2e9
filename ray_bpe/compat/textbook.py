"""The interface of Go's itsubaki/gpt: one text in, ordered merge rules out."""

import operator
from typing import TextIO

from tqdm import tqdm

from ray_bpe.bpe.core.history import Rules
from ray_bpe.bpe.core.learner import Learner, in_one_window
from ray_bpe.formats import gob
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.tally import Tally
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.storage.location import Location, Url
from ray_bpe.tokenizer.model import END_OF_TEXT, MergeRules, Model, rules_of

# Each move of the progress bar costs a pass over the words, so the moves get ever longer.
_FIRST_STRIDE = 256
_STRIDE_GROWTH = 4


def train_bpe(
    text: str, vocab_size: int, end_token: str = END_OF_TEXT, *, progress: TextIO | None = None
) -> dict[tuple[int, int], int]:
    """Learn up to `vocab_size - 257` rules `(left id, right id) -> new id`, in order.

    Text is split by the pattern `simple`, and of equally frequent pairs the first seen wins.
    A progress bar goes to the stream `progress`, if one is given.
    """
    if progress is not None and not hasattr(progress, "write"):
        raise TypeError("progress takes a stream, such as sys.stderr")
    base = Model.untrained(Recipe(steps_of("simple")))
    wanted = max(0, operator.index(vocab_size) - len(base.tokens) - 1)
    pretokenizer = Pretokenizer(base.recipe, [end_token])
    words = Tally(pretokenizer.specials)
    words.add(pretokenizer.pretokenize(Strings.of_texts([text])))
    learner = Learner(base, in_one_window(words.counts()), Rules("first_seen"), {})
    if progress is None:
        learner.grow(len(base.tokens) + wanted)
    else:
        _grow_with_bar(learner, wanted, progress)
    return rules_of(learner.model())


def save_merges(path: Url, rules: MergeRules) -> None:
    """Write rules, in order, as Go's gob."""
    Location.of(path).write(gob.render_rules(rules))


def load_merges(path: Url) -> dict[tuple[int, int], int]:
    file = Location.of(path)
    return gob.parse_rules(file.read(), file)


def _grow_with_bar(learner: Learner, wanted: int, stream: TextIO) -> None:
    stride = _FIRST_STRIDE
    with tqdm(total=wanted, desc="Training BPE", unit=" merges", file=stream) as bar:
        while asked := min(stride, wanted - len(learner.merges)):
            learner.grow(len(learner.tokens) + asked)
            learned = len(learner.merges) - bar.n
            bar.update(learned)
            if learned < asked:
                return
            stride *= _STRIDE_GROWTH
