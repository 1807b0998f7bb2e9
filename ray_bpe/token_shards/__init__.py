"""A corpus as shards of token ids, for `ray-bpe tokenize`."""
