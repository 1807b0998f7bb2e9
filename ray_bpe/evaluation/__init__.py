"""Measuring how well tokenizers encode a corpus, and showing the result."""

FEW_DOCUMENTS = 3  # by default, the report lists the tokens that occur in fewer
