"""How well tokenizers encode a corpus: measuring it, and showing it."""
