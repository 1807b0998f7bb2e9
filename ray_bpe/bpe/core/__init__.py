"""Learning merges in rounds, with no I/O. docs/design.md explains why the rounds are exact."""
