"""BPE on workers: the rounds of `core` across shards, their stored merges, and further methods."""
