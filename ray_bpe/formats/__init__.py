"""Tokenizer files."""
