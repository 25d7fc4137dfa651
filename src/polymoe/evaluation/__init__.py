"""Exact evaluation of any model with any metric, on any number of ranks. docs/reference/python.md gives the rules."""
