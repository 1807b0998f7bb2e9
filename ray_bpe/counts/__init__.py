"""Counting a corpus's pretokens on workers, storing the counts, and mixing them."""
