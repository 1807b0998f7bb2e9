"""This package holds the model that training produces, and encodes and decodes text with it."""
