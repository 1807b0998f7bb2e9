"""This package measures how well tokenizers encode a corpus, and shows the result."""
