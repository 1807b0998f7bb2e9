"""Train with one of the other trainers: python benchmarks/peers.py PEER CORPUS SIZE OUTPUT.

Each writes the tokens that it learned, in order, so that its result can be compared with ours.
"""

import pickle
import sys
from pathlib import Path

END = "<|endoftext|>"
GPT2 = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def documents(corpus):
    rest = b""
    with Path(corpus).open("rb") as file:
        while block := file.read(1 << 24):
            *whole, rest = (rest + block).split(END.encode())
            yield from map(bytes.decode, whole)
    yield rest.decode()


def gigabpe(corpus, size):
    import gigabpe

    _, merges = gigabpe.train_bpe(
        [corpus], vocab_size=size, pretokenizer="bytelevel", special_tokens=[END]
    )
    return [left + right for left, right in merges]


def gigatoken(corpus, size):
    import gigatoken

    _, merges = gigatoken.train_bpe(corpus, size, [END])
    return [left + right for left, right in merges]


def rustbpe(corpus, size):
    import rustbpe

    tokenizer = rustbpe.Tokenizer()
    tokenizer.train_from_iterator(documents(corpus), size - 1, pattern=GPT2)
    ranks = sorted(tokenizer.get_mergeable_ranks(), key=lambda entry: entry[1])
    return [bytes(token) for token, _ in ranks[256:]]


def ffbpe(corpus, size):
    import ffbpe

    counter = ffbpe.PreTokenizer([END]).word_counter()
    counter.add_source(documents(corpus))
    trainer = ffbpe.BpeTrainer([END])
    trainer.add_word_counter(counter)
    trainer.train(size)
    vocab = trainer.vocab
    return sorted(vocab, key=vocab.get)[257:]


def tokenizers(corpus, size):
    import json

    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END],
        initial_alphabet=level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(documents(corpus), trainer)
    return [left + right for left, right in json.loads(tokenizer.to_str())["model"]["merges"]]


PEERS = {peer.__name__: peer for peer in (gigabpe, gigatoken, rustbpe, ffbpe, tokenizers)}
# The alphabet with which our merges must equal a peer's. gigabpe splits at line ends: none does.
ALPHABETS = {
    "gigatoken": "byte_level",
    "tokenizers": "byte_level",
    "rustbpe": "raw",
    "ffbpe": "raw",
}

if __name__ == "__main__":
    peer, corpus, size, output = sys.argv[1:]
    Path(output).write_bytes(pickle.dumps(PEERS[peer](corpus, int(size))))
