"""Compiles steps to tables, so that one kernel scans for any regular expression.

The `parser` reads a step as a tree, and `graph` turns the tree into the paths of a backtracking
engine. `choices` works out every choice on those paths in advance, which gives a `machine`, and
`scanner` runs that.
"""
