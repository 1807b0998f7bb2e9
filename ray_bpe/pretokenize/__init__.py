"""Split text into pretokens: special tokens first, then the pattern."""
