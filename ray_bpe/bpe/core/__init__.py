"""This package learns merges, with no I/O. docs/design.md explains why its rounds are exact."""
