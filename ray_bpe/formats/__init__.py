"""Tokenizer files, read and written. `table.py` lists the formats."""
