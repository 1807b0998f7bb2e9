"""This package runs the rounds of `training` on workers, and stores the merges that they yield."""
