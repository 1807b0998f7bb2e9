"""What pruning costs: the tokens that held-out text then takes.

    python benchmarks/pruning.py tokenizer.model text.txt cjk.txt --pattern llama3

A corpus is one UTF-8 file with <|endoftext|> between documents, of which every tenth is held out.
The tokenizer is pruned on the first corpus. The last row is then extended on the second.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import harness

import ray_bpe
from ray_bpe.formats.reading import read_model
from ray_bpe.jobs.prune import Prune
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.config import make_config, make_spec
from ray_bpe.settings.specs import PruneSpec
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import END_OF_TEXT


def divide(corpus, megabytes, training_file):
    """Write the training documents, and return the held-out ones."""
    with corpus.open("rb") as file:
        documents = file.read(megabytes * 10**6).decode(errors="ignore").split(END_OF_TEXT)
    training = (document for i, document in enumerate(documents) if i % 10)
    training_file.write_bytes(END_OF_TEXT.join(training).encode())
    print(f"{corpus.name}: {len(documents):,} documents")
    return documents[::10]


def without_last_merges(model, size):
    """This is the usual way to shrink a vocabulary, for one whose ids follow its merges."""
    gone = [i for i, _ in enumerate(model.tokens) if i not in model.named.values()]
    gone = set(gone[size - len(model.tokens) :])
    tokens = tuple(b"" if i in gone else token for i, token in enumerate(model.tokens))
    merges = tuple(merge for merge in model.merges if gone.isdisjoint(merge[:3]))
    return replace(model, tokens=tokens, merges=merges)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("corpora", nargs=2, type=Path)
    parser.add_argument("--pattern", help="for a tokenizer that stores none")
    parser.add_argument("--megabytes", type=int, default=100, help="the most to read of a corpus")
    arguments = parser.parse_args()
    given = {"pattern": arguments.pattern, "special_tokens": [END_OF_TEXT]}
    recipe = Recipe.given_in(make_config(**given))
    old = read_model(Location.of(arguments.tokenizer), pattern=recipe, specials=[END_OF_TEXT])
    with tempfile.TemporaryDirectory() as scratch:
        first, second, output = (Path(scratch, name) for name in ("1.txt", "2.txt", "pruned"))
        held_out = [
            divide(corpus, arguments.megabytes, file)
            for corpus, file in zip(arguments.corpora, (first, second), strict=True)
        ]

        def pruned(size=None, min_documents=0):
            settings = {"inputs": first, "output": output, "overwrite": True, "vocab_size": size}
            settings |= {"tokenizer": arguments.tokenizer, "min_documents": min_documents or None}
            return ray_bpe.Tokenizer(Prune(make_spec(PruneSpec, **given, **settings)).run())

        def tokens(tokenizer):
            return [sum(map(len, tokenizer.encode_batch(texts))) for texts in held_out]

        before, size = tokens(ray_bpe.Tokenizer(old)), len(old.tokens)

        def row(name, tokenizer):
            changes = (
                f"{n / was - 1:+.1%}" for n, was in zip(tokens(tokenizer), before, strict=True)
            )
            return [name, f"{len(tokenizer.vocab):,}", *changes]

        rows = [row(f"`--min-documents {n}`", pruned(min_documents=n)) for n in (1, 10)]
        for smaller in (size // 4, size // 2):
            cut = ray_bpe.Tokenizer(without_last_merges(old, smaller))
            rows.append(row("The last merges dropped", cut))
            rows.append(row(f"`--vocab-size {smaller}`", pruned(smaller)))
        extended = ray_bpe.train(second, from_tokenizer=output, vocab_size=size)
        rows.append(row("The same, then extended", extended))
    harness.print_table(["Tokenizer", "Size", *(corpus.name for corpus in arguments.corpora)], rows)


if __name__ == "__main__":
    main()
