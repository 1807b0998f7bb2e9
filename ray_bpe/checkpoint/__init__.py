"""Stored counts and merges. A shard's state is a function of those two."""
