"""Measuring how well tokenizers encode a corpus, and showing the result."""
