"""This package writes a corpus as shards of token ids, for `ray-bpe tokenize`."""
