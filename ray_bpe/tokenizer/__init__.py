"""The model that training produces, and the encoding and decoding of text with it."""
